def header():
    return ["epoch", "loss"]
