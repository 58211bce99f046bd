"""Copies each example DAG into the docs that show it whole. ``make format`` runs this."""

from __future__ import annotations

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
_QUOTE = re.compile(r'(```python title="(dags/.+?)"\n).*?(?=```)', re.DOTALL)


def refreshed(page: str) -> str:
    return _QUOTE.sub(lambda quote: quote[1] + (ROOT / quote[2]).read_text(), page)


if __name__ == "__main__":
    for path in (ROOT / "docs").rglob("*.md"):
        path.write_text(refreshed(path.read_text()))
