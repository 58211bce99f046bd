"""An argument refers to itself through bound methods, a partial and a child."""

import functools

import airflow_provider_kinetic as kinetic


class Callback:
    def __init__(self, trainer):
        self.trainer = trainer


class Trainer:
    def __init__(self):
        self.steps = 0
        self.callback = Callback(self)
        self.hooks = [self.advance, functools.partial(self.advance, by=10)]

    def advance(self, by=1):
        self.steps += by


@kinetic.run()
def train(trainer):
    for hook in trainer.hooks:
        hook()
    return trainer.callback.trainer.steps


if __name__ == "__main__":
    result = train(Trainer())
