"""Reads YAML configs: the user's own, and by name those that come with the package."""

import re
from collections.abc import Mapping
from functools import reduce
from pathlib import Path
from typing import Any

import mergedeep
import yaml

from lightning_merge.errors import UserError, require, unknown
from lightning_merge.methods import method_settings

_SHIPPED = Path(__file__).parent / "configs"

MOST_VALUES = 100_000

# Paths and names, which stay as typed: a folder may be called 1.10, 010 or 2024_01.
_TEXT_OPTIONS = {
    *("base", "out", "model", "data", "train", "validation", "test", "input", "output", "json", "extends"),
    *(
        "task",
        "inputs",
        "labels",
        "exclude",
        "title",
        "text",
        "choose",
        "keep",
        "only",
        "drop",
        "repo",
        "scores",
        "disagreements",
        "log",
        "split_by",
        "plots",
        "recipe",
        "base_model",
    ),
}
_NAMED_ENTRIES = {"experts", "files", "tasks", "classes", "rows", "sections"}  # their keys are the user's names
_OTHERS_SETTINGS = {"method", "trainer", "published"}
_TAG = "tag:yaml.org,2002:"


def parse_yaml(text: str | bytes, origin: object, option: str = "") -> Any:
    """`option` says which option this is the value of, if it is not a whole config."""
    try:
        loader = yaml.SafeLoader(text)
        node = loader.get_single_node()
        if node is None:
            return None
        require(
            _count_values(node, {}) <= MOST_VALUES,
            f"{origin} holds over {MOST_VALUES:,} values once its aliases are expanded, and a config takes no more.",
        )
        for key in reversed(option.split(".")) if option else ():
            node = yaml.MappingNode(f"{_TAG}map", [(yaml.ScalarNode(f"{_TAG}str", key), node)])
        value = loader.construct_document(_keep_text(node))
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{origin} is not valid YAML: {' '.join(str(error).split())}") from error
    except RecursionError as error:
        raise UserError(f"{origin} is nested too deeply, or has an alias that holds itself.") from error
    return reduce(dict.__getitem__, option.split("."), value) if option else value


def _count_values(node: yaml.Node, counted: dict[int, int]) -> int:
    if id(node) not in counted:
        children = [each for pair in node.value for each in pair] if isinstance(node, yaml.MappingNode) else node.value
        is_scalar = isinstance(node, yaml.ScalarNode)
        counted[id(node)] = 1 if is_scalar else 1 + sum(_count_values(child, counted) for child in children)
    return counted[id(node)]


def _keep_text(node: yaml.Node, place: str = "options") -> yaml.Node:
    """A copy in which keys, names and paths are text. `place` is options, text, names or settings."""
    if isinstance(node, yaml.ScalarNode):
        kind = node.tag.removeprefix(_TAG)
        if kind == "int" and re.fullmatch(r"0\d+", node.value) and place not in ("text", "names"):
            return yaml.ScalarNode(node.tag, str(int(node.value)))  # YAML would read 010 as octal
        if kind == "timestamp" or (kind in ("int", "float", "bool") and place in ("text", "names")):
            return yaml.ScalarNode(f"{_TAG}str", node.value)
        return node
    if isinstance(node, yaml.SequenceNode):
        return yaml.SequenceNode(node.tag, [_keep_text(each, place) for each in node.value], node.start_mark)
    pairs, seen = [], set()
    for key, value in node.value:
        name = key.value if isinstance(key, yaml.ScalarNode) else "<<"
        if name in seen:  # YAML would keep the last, and drop a row or an expert without a word
            raise yaml.MarkedYAMLError(problem=f"'{name}' stands twice", problem_mark=key.start_mark)
        seen |= {name} - {"<<"}
        pairs.append((_keep_text(key, "text"), _keep_text(value, _place_under(place, name, value))))
    return yaml.MappingNode(node.tag, pairs, node.start_mark)


def _place_under(place: str, key: str, value: yaml.Node) -> str:
    if key == "<<" or place == "settings":
        return place
    if place == "names":
        return "options" if isinstance(value, yaml.MappingNode) else "text"
    if key in _OTHERS_SETTINGS:
        return "settings"
    return "names" if key in _NAMED_ENTRIES else "text" if key in _TEXT_OPTIONS else "options"


def shipped_configs() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_SHIPPED.rglob("*.yaml"))}


def read_config(name: str | Path) -> dict[str, Any]:
    """The options in a YAML file or a shipped config, laid over those of the config that it `extends`."""
    return _read(name, Path(), ())


def _read(name: str | Path, folder: Path, readers: tuple[Path, ...]) -> dict[str, Any]:
    path = folder / Path(name).expanduser()
    if not path.is_file():
        shipped = shipped_configs()
        if str(name) not in shipped:
            raise UserError(f"--config {name}: no such file. {unknown('shipped config', str(name), shipped)}")
        path = shipped[str(name)]
    require(path.resolve() not in readers, f"{name} extends itself.")
    config = parse_yaml(path.read_bytes(), name) or {}
    require(isinstance(config, dict), f"{name} must hold 'option: value' lines.")
    if "extends" not in config:
        return config
    under = _read(str(config.pop("extends")), path.parent, (*readers, path.resolve()))
    return _without_removed(overlay(under, config), under, config)


def _without_removed(merged: Any, under: Any, over: Any) -> Any:
    """In a config that extends another, null removes a key."""
    if not isinstance(under, dict) or not isinstance(over, dict):
        return merged
    kept = (key for key in merged if not (key in under and over.get(key, ...) is None))
    return {key: _without_removed(merged[key], under.get(key), over.get(key)) for key in kept}


def overlay(*configs: Mapping[str, Any]) -> dict[str, Any]:
    """A new config in which later ones win. Mappings combine key by key."""
    return mergedeep.merge({}, *configs)


def with_option(config: Mapping[str, Any], key: str, value: Any) -> dict[str, Any]:
    """A copy of a config with one option replaced. `key` may have dots, as in merge.method.scale."""
    first, _, rest = key.partition(".")
    if rest:
        group = config.get(first) or {}
        if first == "method" and (isinstance(group, str) or "class_path" in group):
            group = method_settings(group)
        require(isinstance(group, Mapping), f"{first} must hold 'key: value' lines, not {group!r}.")
        value = with_option(group, rest, value)
    return {**config, first: value}
