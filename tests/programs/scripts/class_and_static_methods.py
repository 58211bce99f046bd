"""A class method gets the subclass that it was called on, and a static method gets no instance."""

import airflow_provider_kinetic as kinetic


class Model:
    width = 8

    @classmethod
    @kinetic.run()
    def build(cls, depth):
        return cls.width * depth

    @staticmethod
    @kinetic.run()
    def steps(examples, batch=4):
        return examples // batch


class Large(Model):
    width = 64


if __name__ == "__main__":
    result = Large.build(2), Large().steps(10)
