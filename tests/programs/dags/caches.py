"""The caches of functools work, on a recursive function and on an argument."""

import functools

from airflow.sdk import DAG, task


@functools.cache
def paths(depth):
    return 1 if depth < 2 else paths(depth - 1) + paths(depth - 2)


class Corpus:
    def __init__(self, text):
        self.text = text
        self.count = functools.cache(self._count)

    def _count(self, word):
        return self.text.split().count(word)

    @functools.cached_property
    def vocabulary(self):
        return sorted(set(self.text.split()))


@task.kinetic
def train(corpus):
    counts = [corpus.count(word) for word in corpus.vocabulary * 2]
    return [paths(30), paths.cache_info().hits, counts, corpus.count.cache_info().hits]


with DAG("caches"):
    train(Corpus("a b a"))
