class Tracker:
    def __init__(self):
        self.losses = []


tracker = Tracker()
MISSING = object()


def best():
    return min(tracker.losses, default=None)


def value_or(value, default):
    return default if value is MISSING else value
