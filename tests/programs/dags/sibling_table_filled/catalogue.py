SIZES = {"small": 64, "base": 256}
