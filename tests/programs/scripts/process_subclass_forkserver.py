"""A subclass of `Process` starts from a fork server and answers through a queue."""

import multiprocessing

import airflow_provider_kinetic as kinetic


class Loader(multiprocessing.get_context("forkserver").Process):
    def __init__(self, queue):
        super().__init__()
        self.queue = queue

    def run(self):
        self.queue.put(type(self).__name__)


@kinetic.run()
def train():
    queue = multiprocessing.get_context("forkserver").Queue()
    loader = Loader(queue)
    loader.start()
    loader.join()
    return loader.exitcode or queue.get()


if __name__ == "__main__":
    result = train()
