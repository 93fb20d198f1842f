"""Fill a page's template. It escapes all text, and the scripts draw the charts."""

from importlib.resources import files
from typing import Any

from lightning_ext.report._text import figure, shortened

_STYLES = ("page.css", "charts.css", "tables.css")
_SCRIPTS = ("axes.js", "charts.js", "viewer.js", "tables.js", "page.js")


def render(template: str, data: dict[str, Any], **content: Any) -> str:
    """Return a whole page, with its scripts and styles inside it. ``data`` is for the scripts."""
    import jinja2
    from plotly.offline import get_plotlyjs

    items: list[Any] = []

    def for_scripts(item: Any) -> int:
        items.append(item)
        return len(items) - 1

    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(figure=figure, shortened=shortened)
    environment.globals.update(for_scripts=for_scripts)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment.get_template(template).render(
        data=data | {"items": items},
        style="".join(map(_asset, _STYLES)),
        scripts=[get_plotlyjs(), "".join(map(_asset, _SCRIPTS))],
        **content,
    )


def _asset(name: str) -> str:
    return files(f"{__package__}._assets").joinpath(name).read_text(encoding="utf-8")
