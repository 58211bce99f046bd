MODELS = {}


def register(name):
    def add(cls):
        if name in MODELS:
            raise KeyError(f"{name} is already registered")
        MODELS[name] = cls
        return cls

    return add


def build(name, **options):
    return MODELS[name](**options)
