"""The names and strings in a call's code and values, which show what else it may read."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass, field

WORD = re.compile(r"\w+")
_DOTTED_NAME = re.compile(r"[^\W\d]\w*(?:[.:]\w+)+")
# A longer text is prose or data, and not a file's or a module's name.
_MAX_NAME_LENGTH = 300


@dataclass
class Mentions:
    """What code and values mention."""

    # The variables and attributes that the code uses.
    names: set[str] = field(default_factory=set)
    # The words in strings, and those of them that are joined by dots.
    words: set[str] = field(default_factory=set)
    dotted: set[str] = field(default_factory=set)
    has_working_dir: bool = False

    def add_text(self, text: str) -> None:
        if len(text) <= _MAX_NAME_LENGTH and "\n" not in text:
            self.words.update(WORD.findall(text))
            self.dotted.update(name.replace(":", ".") for name in _DOTTED_NAME.findall(text))
            self.has_working_dir |= text in (".", "./")

    def add_tree(self, tree: ast.AST) -> None:
        for node in ast.walk(tree):
            if isinstance(node, ast.Name):
                self.names.add(node.id)
            elif isinstance(node, ast.Attribute):
                self.names.add(node.attr)
            elif isinstance(node, ast.alias):
                self.names.update(node.name.split("."))
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                self.add_text(node.value)
