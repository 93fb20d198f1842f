"""What MkDocs needs besides ``mkdocs.yml``: two pages from the root, and docstring examples."""

import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]


def on_files(files, config):
    """Add the README as the home page, and the changelog, with links that fit their new place."""
    for source, page in {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}.items():
        text = (ROOT / source).read_text("utf-8")
        text = text.replace("](docs/", "](").replace("](CHANGELOG.md", "](changelog.md")
        text = re.sub(r"\[([^]]*)\]\(LICENSE\)", r"\1", text)
        files.append(File.generated(config, page, content=text))
    return files


def on_page_markdown(markdown, **_):
    """Point links to the README at the home page."""
    return markdown.replace("../README.md", "index.md")


class Examples(griffe.Extension):
    """Shows a docstring's ``Example:`` as code, which griffe does only for ``Examples:``."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)
