_precision = "float32"


class Defaults:
    seed = 0


def set_precision(name):
    global _precision
    _precision = name


def banner():
    return "original"


def describe():
    return _precision, Defaults.seed, banner()
