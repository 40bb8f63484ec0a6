"""The report as one self-contained HTML page, and as Markdown. Every string is escaped here, and nowhere else."""

import base64
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

from lightning_merge.store.model_card import markdown_text
from lightning_merge.studies.report.outline import Heading
from lightning_merge.studies.report.tables import Table

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2530; background: white; max-width: 70rem; margin: 2rem auto;
  padding: 0 1rem; overflow-wrap: break-word }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #d5dbe1 }
p { max-width: 48rem }
nav { display: flex; flex-wrap: wrap; gap: .2rem 1.2rem }
a { color: #1f6fb2 }
figure { margin: 1.5rem 0 }
figcaption { font-weight: 600; margin-bottom: .3rem }
img { max-width: 100% }
.wide { overflow-x: auto }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .55rem; border-bottom: 1px solid #e4e8ec; text-align: right }
th { vertical-align: bottom; border-bottom: 2px solid #8794a1 }
td { white-space: nowrap }
.text { text-align: left; white-space: normal }
.text:first-child { min-width: 9rem }
.marked { background: #e8f2fb; font-weight: 600 }
"""


class Picture(NamedTuple):
    caption: str
    path: str  # relative to the report
    png: bytes
    width: int


Part = Heading | Picture | Table | str


def html_page(title: str, parts: Sequence[Part]) -> str:
    links = [
        f'<a href="#part{index}">{escape(part.text)}</a>'
        for index, part in enumerate(parts)
        if isinstance(part, Heading)
    ]
    body = "\n".join(_html(index, part) for index, part in enumerate(parts))
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{escape(title)}</title>
<style>{_STYLE}</style>
<h1>{escape(title)}</h1>
<nav>{" ".join(links)}</nav>
{body}
</html>
"""


def _html(index: int, part: Part) -> str:
    if isinstance(part, str):
        return f"<p>{escape(part)}</p>"
    if isinstance(part, Heading):
        return f'<h2 id="part{index}">{escape(part.text)}</h2>'
    if isinstance(part, Picture):
        source = f"data:image/png;base64,{base64.b64encode(part.png).decode()}"
        content = f'<img alt="{escape(part.caption)}" width="{part.width}" src="{source}">'
    else:
        rows = [
            _html_row(cells, "td", part.text_columns, place == part.marked) for place, cells in enumerate(part.rows)
        ]
        content = "\n".join(
            ['<div class="wide"><table>', _html_row(part.header, "th", part.text_columns), *rows, "</table></div>"]
        )
    caption = f"<figcaption>{escape(part.caption)}</figcaption>" if part.caption else ""
    return f"<figure>{caption}{content}</figure>"


def _html_row(cells: Sequence[str], tag: str, text_columns: int, marked: bool = False) -> str:
    starts = [f'<{tag} class="text">' if place < text_columns else f"<{tag}>" for place in range(len(cells))]
    inside = "".join(f"{start}{escape(cell)}</{tag}>" for start, cell in zip(starts, cells, strict=True))
    return f'<tr class="marked">{inside}</tr>' if marked else f"<tr>{inside}</tr>"


def markdown_page(title: str, parts: Sequence[Part]) -> str:
    return "\n\n".join([f"# {markdown_text(title)}", *map(_markdown, parts)]) + "\n"


def _markdown(part: Part) -> str:
    if isinstance(part, str):
        text = markdown_text(part)
        return f"\\{text}" if text.startswith(("#", "-", "+")) else text
    if isinstance(part, Heading):
        return f"## {markdown_text(part.text)}"
    caption = f"**{markdown_text(part.caption)}**\n\n" if part.caption else ""
    if isinstance(part, Picture):
        return f"{caption}![{markdown_text(part.caption)}]({part.path})"
    rule = ["---" if place < part.text_columns else "---:" for place in range(len(part.header))]
    rows = [[markdown_text(cell) for cell in cells] for cells in part.rows]
    if part.marked is not None:
        rows[part.marked][0] = f"**{rows[part.marked][0]}**"
    return caption + "\n".join(
        f"| {' | '.join(cells)} |" for cells in (list(map(markdown_text, part.header)), rule, *rows)
    )
