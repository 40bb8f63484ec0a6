"""A recipe's `chat_template`: auto, a format's name, or a template of its own."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning_merge.checkpoints.side_files import TOKENIZER_CONFIG, patch_tokenizer
from lightning_merge.errors import unknown
from lightning_merge.storage import read_json

_TURNS = "{%% for message in messages %%}{{ %s }}{%% endfor %%}{%% if add_generation_prompt %%}{{ %s }}{%% endif %%}"
_NAMED = {
    "chatml": _TURNS
    % (r"'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n'", r"'<|im_start|>assistant\n'"),
    "llama3": "{{ bos_token }}"
    + _TURNS
    % (
        r"'<|start_header_id|>' + message['role'] + '<|end_header_id|>\n\n' + message['content'] | trim + '<|eot_id|>'",
        r"'<|start_header_id|>assistant<|end_header_id|>\n\n'",
    ),
}


def choose_template(asked: str, tokenizers: Sequence[Any]) -> str | None:
    if asked == "auto":
        templates = (getattr(each, "chat_template", None) for each in tokenizers)
        counts = Counter(each.get("default") if isinstance(each, dict) else each for each in templates if each)
        return counts.most_common(1)[0][0] if counts else None
    if "{" in asked:
        return asked
    if asked not in _NAMED:
        raise unknown("or unsupported chat_template (give the template itself in its place):", asked, ["auto", *_NAMED])
    return _NAMED[asked]


def write_template(template: str, folder: Path) -> None:
    """In the tokenizer's config too if it has one there, since older releases of transformers read only that."""
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    if (folder / TOKENIZER_CONFIG).exists() and "chat_template" in read_json(folder / TOKENIZER_CONFIG):
        patch_tokenizer(folder, {"chat_template": template})
