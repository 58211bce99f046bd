"""MkDocs hooks. The docs link to files of the repository, and the site gets a page for each."""

from __future__ import annotations

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
_LINK = re.compile(r"(?<=\]\()\.\./[^)#\s]+(?=\))")
_LANGUAGES = {".py": "python", ".yaml": "yaml", ".json": "json"}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    linked = (
        _repository_file(page, link)
        for page in DOCS.rglob("*.md")
        for link in _LINK.findall(page.read_text())
    )
    for path in sorted(set(filter(None, linked))):
        code = f"```{_LANGUAGES.get(path.suffix, 'text')}\n{(ROOT / path).read_text()}```"
        page = f"---\nsearch: {{exclude: true}}\n---\n# {path}\n\n{code}\n"
        files.append(File.generated(config, f"source/{path}.md", content=page))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    own = DOCS / page.file.src_uri

    def to_page(link: re.Match[str]) -> str:
        path = _repository_file(own, link[0])
        return os.path.relpath(DOCS / f"source/{path}.md", own.parent) if path else link[0]

    return _LINK.sub(to_page, markdown)


def on_page_content(html: str, **_: object) -> str:
    """Remove Sphinx's marker from docstrings. The code after it is a block in Markdown too."""
    return html.replace("<p>.. code-block:: python</p>", "")


def _repository_file(page: Path, link: str) -> Path | None:
    """Return the file outside the docs that a link leads to. MkDocs reports a missing one."""
    target = (page.parent / link).resolve()
    is_outside = target.is_file() and not target.is_relative_to(DOCS)
    return target.relative_to(ROOT) if is_outside else None
