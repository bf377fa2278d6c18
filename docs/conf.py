"""Sphinx's settings. The site has the pages that the README's table of the manual names."""

import re
from typing import Any

project = html_title = "fljax"
extensions = ["myst_parser"]
root_doc = "README"
include_patterns = ["README.md", "BUILD.md", "CHANGELOG.md", "docs/*.md"]
myst_heading_anchors = 3
html_theme = "furo"
html_show_copyright = False


def _add_contents(_: Any, page: str, source: list[str]) -> None:
    if page == root_doc:
        entries = re.findall(r"^\| \[(.+?)\]\((\S+)\.md\) \|", source[0], re.MULTILINE)
        lines = "".join(f"{title} <{name}>\n" for title, name in entries)
        source[0] += f"\n```{{toctree}}\n:hidden:\n{lines}```\n"


def setup(app: Any) -> None:
    app.connect("source-read", _add_contents)
