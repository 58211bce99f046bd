from . import settings


def plan():
    return {"batch": settings.BATCH, **settings.OPTIMIZER}
