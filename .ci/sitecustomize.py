"""Runs at the start of each process on the Python that `run` installs."""

import gc

# The tests mostly start processes that import large libraries, and at the default threshold of 700
# a sixth of that time goes on looking for garbage.
gc.set_threshold(20_000)
