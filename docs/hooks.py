"""What MkDocs needs besides ``mkdocs.yml``: two pages from the root, and docstring markup."""

import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
REFERENCE = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/reference/*.md"))
CLASSES = {name: path for path, name in re.findall(r"(?m)^::: (\S+\.([A-Z]\w+))$", REFERENCE)}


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


class Docstrings(griffe.Extension):
    """Links the public classes, and shows ``Example:`` as code, as griffe does ``Examples:``."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            text = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)
            obj.docstring.value = re.sub(r"(?<!`)`(\w+)`(?!`)", _link, text)


def _link(name):
    return f"[{name[0]}][{CLASSES[name[1]]}]" if name[1] in CLASSES else name[0]
