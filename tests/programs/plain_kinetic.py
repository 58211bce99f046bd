"""What a program imports in place of the provider when it runs in plain Python."""

import os
from pathlib import Path


def run(**options):
    return lambda function: function


def Data(path):
    return path


def output_dir():
    return Path(os.environ["PLAIN_OUTPUT_DIR"])
