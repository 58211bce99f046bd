"""The checks on a command's words and on its ``outputs`` folder that need no file."""

from __future__ import annotations

import numbers
import os
from pathlib import PurePosixPath

from airflow_provider_kinetic.core.config.data import Data
from airflow_provider_kinetic.exceptions import ConfigurationError

_EXAMPLE = "['python', 'train.py', '--epochs', '3']"


def parse_words(command: object) -> list[str | Data]:
    """Return a command's words, each as text or as a ``Data`` that has a source."""
    if isinstance(command, str):
        raise ConfigurationError(
            f"command is one string, and no shell splits it; give a list of words like {_EXAMPLE} "
            "or, for a shell's syntax, ['bash', '-c', '...']."
        )
    if not isinstance(command, list | tuple) or isinstance(command, Data):
        kind = type(command).__name__
        raise ConfigurationError(f"command is a {kind}; give a list of words like {_EXAMPLE}.")
    words = [_parse_word(word, f"command[{index}]") for index, word in enumerate(command)]
    if not words or words[0] == "":
        raise ConfigurationError(f"command names no program; give a list like {_EXAMPLE}.")
    return words


def parse_outputs(outputs: object) -> str:
    """Return the outputs folder as a normalised path inside the working directory."""
    if isinstance(outputs, str | os.PathLike):
        path = PurePosixPath(outputs)
        is_inside = not path.is_absolute() and ".." not in path.parts and bool(path.parts)
        if is_inside and not str(path).startswith("~") and not {":", "\0"} & set(str(path)):
            return str(path)
    raise ConfigurationError(
        f"outputs cannot be {repr(outputs)[:80]}; give a folder inside the working directory, like "
        "'out'. Where it is stored is set by output_dir."
    )


def check_resumable(hosts: int) -> None:
    """Raise ``ConfigurationError`` unless the provider can commit for a program on these hosts."""
    if hosts > 1:
        raise ConfigurationError(
            f"resumable=True needs one host and the job has {hosts}, whose files could be "
            "committed at different steps; leave it out, and have the program call "
            "kinetic.commit() after each save."
        )


def _parse_word(word: object, where: str) -> str | Data:
    if isinstance(word, Data):
        return "" if word.source is None else word
    if not isinstance(word, str | numbers.Number | os.PathLike):
        shown = "None" if word is None else f"a {type(word).__name__}"
        raise ConfigurationError(f"{where} is {shown}; give text, a number, a path or a Data.")
    text = str(word) if isinstance(word, numbers.Number) else os.fsdecode(word)
    if "\0" in text:
        raise ConfigurationError(f"{where} holds a NUL character, which no program can be given.")
    if "Data(source=" in text:
        raise ConfigurationError(
            f"{where} has a Data formatted into its text; make the Data a word of its own, or give "
            "it a fixed path with volumes={'/data': Data(...)}."
        )
    return str.__str__(text)  # The value, also of an enum that is a str.
