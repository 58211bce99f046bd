"""What a program imports in place of the provider when it runs in plain Python."""

import os
from pathlib import Path


def run(function=None, **options):
    return function or (lambda decorated: decorated)


def Data(path):
    return path


def output_dir():
    return Path(os.environ["PLAIN_OUTPUT_DIR"])
