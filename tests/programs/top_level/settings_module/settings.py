MAX_TOKENS = 128
BATCH = 2**5
OPTIMIZER = {"rate": 2**-4}
_verbose = False


def configure():
    global MAX_TOKENS, BATCH, _verbose
    MAX_TOKENS, BATCH, _verbose = 4096, 8, True
    OPTIMIZER["rate"] = 0.5


def is_verbose():
    return _verbose
