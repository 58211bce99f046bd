import options


def rate():
    return options.current.rate
