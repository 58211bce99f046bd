from functools import singledispatch


@singledispatch
def summarise(value):
    return "unknown"
