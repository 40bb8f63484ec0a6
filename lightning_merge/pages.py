"""Fills Jinja templates. Every value is escaped for the template's format, so a user's text stays text."""

import html
import re
from pathlib import Path
from typing import Any


def markdown_text(value: object) -> str:
    """One line that Markdown shows as it is, even inside a table."""
    return re.sub(r"([\\`*_\[\]|])", r"\\\1", html.escape(" ".join(str(value).split()), quote=False))


def render(template: Path, **values: Any) -> str:
    """`template` is NAME.html.jinja or NAME.md.jinja. The `safe` filter turns escaping off for a value."""
    import jinja2

    is_html = ".html" in template.suffixes
    environment = jinja2.Environment(
        autoescape=is_html,
        finalize=lambda value: value if is_html or hasattr(value, "__html__") else markdown_text(value),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.from_string(template.read_text(encoding="utf-8")).render(values)
