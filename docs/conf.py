"""Sphinx's settings. The README is the site's first page, and its table "Manual" is the site's contents.

So no page needs a directive of Sphinx, and each stays readable as plain Markdown.
"""

import re
import shutil
from pathlib import Path

from sphinx.application import Sphinx

project = "l3agent"
extensions = ["myst_parser"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/**.md"]
exclude_patterns = [".*", "build"]
myst_heading_anchors = 3
# Flags and quotes must stay as they are typed.
smartquotes = False
highlight_language = "none"

html_theme = "furo"
html_title = "l3agent"
html_static_path = html_css_files = ["site.css"]
html_show_copyright = False
html_copy_source = False


def add_contents(app: Sphinx, page: str, source: list[str]) -> None:
    if page == root_doc:
        for part, links in re.findall(r"(?m)^\| (\w[\w ]*) \| (\[.*)", source[0].partition("## Manual")[2]):
            pages = "\n".join(re.findall(r"\]\((\S+)\.md\)", links))
            source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {part}\n\n{pages}\n```\n"


def add_index(app: Sphinx, error: Exception | None) -> None:
    if not error:
        shutil.copyfile(Path(app.outdir, f"{root_doc}.html"), Path(app.outdir, "index.html"))


def setup(app: Sphinx) -> None:
    app.connect("source-read", add_contents)
    app.connect("build-finished", add_index)
