TABLE = {}


def look_up(key):
    return TABLE.get(key, "missing")
