"""Turns a command line and its config files into a command's keyword arguments."""

import inspect
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import yaml

from lightning_merge.cli.help import COMMANDS, OPEN_GROUPS, open_groups, parser_for
from lightning_merge.config_files import parse_yaml, read_config, with_option
from lightning_merge.errors import UserError, require, unknown
from lightning_merge.methods import build_method, describe_method, method_settings

_LISTS = {
    *("experts", "exclude", "inputs", "labels", "tasks", "classes", "files", "drop", "log"),
    *("rows", "seeds", "choose", "keep", "only"),
}


def _split_options(arguments: Sequence[str]) -> dict[str, list[str]]:
    options: dict[str, list[str]] = {}
    values = None
    for argument in arguments:
        if argument.startswith("--"):
            key, equals, value = argument[2:].partition("=")
            key = key.replace("-", "_")
            values = options[key] = options.get(key, []) if key in _LISTS or key == "config" else []
            values += [value] if equals else []
        elif values is None:
            raise UserError(f"'{argument}' belongs to no option. Options start with --.")
        else:
            values.append(argument)
    return options


def _with_group_option(config: dict[str, Any], key: str, value: Any) -> dict[str, Any]:
    """`key` names a group such as trainer, or a setting in one."""
    key = key.replace("method.init_args.", "method.").replace("method.class_path", "method.name")
    names = key.split(".")
    last = names[-1]
    if last not in OPEN_GROUPS:
        return with_option(config, key, value)
    current = reduce(lambda group, name: group.get(name) or {}, names, config)
    if last == "method":
        current, value = method_settings(current), method_settings(value)
        current = current if current["name"] == value["name"] else {}  # those are another method's settings
    require(isinstance(value, dict) and isinstance(current, dict), f"Set {last} as --{key}.KEY VALUE.")
    return with_option(config, key, current | value)


def _gather(function: Callable[..., Any], options: dict[str, list[str]]) -> dict[str, Any]:
    """The config files' options, overlaid with the command line's."""
    parameters = inspect.signature(function).parameters
    groups = open_groups(function)
    config = {name: parameters[name].default for name in groups}
    for name in options.pop("config", []):
        content = read_config(name)
        is_recipe = "recipe" in parameters and not content.keys().isdisjoint(("merge_method", "models", "slices"))
        for key, value in ({"recipe": name} if is_recipe else content).items():
            if key not in parameters:
                raise unknown(f"key in {name}:", str(key), parameters)
            if key == "seeds" and type(value) is int:
                raise UserError(f"seeds in {name} must be a list, as in [0, 1, 2].")
            if type(value) in (int, float):
                value = str(value)  # typed by the parser, as on the command line
            config[key] = [value] if key in _LISTS and isinstance(value, str) else value
    # Groups first, so that --method.steps counts wherever --method stands.
    for key, values in sorted(options.items(), key=lambda option: "." in option[0]):
        group = key.partition(".")[0]
        if group not in parameters or (group != key and group not in groups):
            raise unknown("option", f"--{key}", [f"--{name}" for name in parameters])
        if not values and parameters[group].annotation in (bool, bool | None):
            values = ["true"]
        require(values, f"--{key} needs a value.")
        if group in groups:
            parsed = [parse_yaml(value, f"--{key}", key) for value in values]
            config = _with_group_option(config, key, parsed[0] if len(parsed) == 1 else parsed)
        else:
            require(key in _LISTS or len(values) == 1, f"--{key} takes one value, not {values}. Quote any spaces.")
            config[key] = values if key in _LISTS else values[0]
    return config


def parse(command: str, arguments: Sequence[str]) -> dict[str, Any]:
    """The keyword arguments that a command line gives to a command's function."""
    function = COMMANDS[command]
    config = _gather(function, _split_options(arguments))
    groups = {name: config.pop(name) for name in open_groups(function)}
    parameters = inspect.signature(function).parameters
    for name, parameter in parameters.items():
        required = parameter.default is parameter.empty
        require(not required or config.get(name) is not None, f"{command} needs --{name}. See --help.")
    parsed = parser_for(function).parse_object(config)
    return {name: groups[name] if name in groups else parsed[name] for name in parameters}


def print_config(command: str, arguments: Sequence[str]) -> None:
    function = COMMANDS[command]
    parameters = inspect.signature(function).parameters
    config = _gather(function, _split_options(arguments))
    if command == "merge":
        config["method"] = describe_method(build_method(config["method"]))
    defaults = {name: None if value.default is value.empty else value.default for name, value in parameters.items()}
    for name in config.keys() - set(open_groups(function)) - _LISTS:
        if isinstance(config[name], str) and isinstance(defaults[name], int | float):
            config[name] = parse_yaml(config[name], f"--{name}")
    print(yaml.safe_dump({**defaults, **config}, sort_keys=False, allow_unicode=True), end="")
