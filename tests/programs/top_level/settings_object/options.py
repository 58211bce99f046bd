class Options:
    def __init__(self):
        self.rate = 0.1

    def choose(self, rate):
        self.rate = rate


current = Options()
