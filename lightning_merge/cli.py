"""The `lightning-merge` program: each command is the exported function of the same name."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import yaml
from jsonargparse import ArgumentParser, DefaultHelpFormatter

import lightning_merge
from lightning_merge.config_files import parse_yaml, read_config, shipped_configs
from lightning_merge.errors import UserError, reported_errors, require, unknown
from lightning_merge.methods import METHODS, build_method, describe_method, method_settings
from lightning_merge.process import quieten_libraries, tune_process

COMMANDS = ("finetune", "merge", "align", "evaluate", "predict", "export", "inspect", "gmerge", "pretrain", "study")

# Arguments whose keys belong to a class that is slow to import. They are checked when that class is built.
_OPEN_GROUPS = {
    "method": "A name from the list below, or the import path of your own class. Set it up with --method.KEY VALUE; "
    "--print_config shows its keys. --method.dare P and --method.boost BETA work with any that needs no data.",
    "router": "G-Merging's router: --router.enabled false, --router.temperature T or --router.top_k K.",
    "trainer": "Any argument of Lightning's Trainer, as --trainer.KEY VALUE.",
    **{
        stage: f"Options for every {stage} step, as --{stage}.KEY VALUE."
        for stage in ("finetune", "merge", "gmerge", "align", "evaluate")
    },
}
_LISTS = {
    "experts",
    "exclude",
    "inputs",
    "labels",
    "tasks",
    "classes",
    "files",
    "rows",
    "seeds",
    "choose",
    "keep",
    "only",
}


class _Parser(ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise UserError(f"{' '.join(message.split())}\nSee '{self.prog} --help'.") from ex


class _Formatter(DefaultHelpFormatter):
    def _fill_text(self, text: str, width: int, indent: str) -> str:
        return text if text.startswith("methods:") else super()._fill_text(text, width, indent)


def _overview() -> str:
    summaries = (f"  {name:<10}{getattr(lightning_merge, name).__doc__.splitlines()[0]}" for name in COMMANDS)
    return "\n".join(
        [
            "usage: lightning-merge COMMAND [--config FILE.yaml] [--print_config] [options]\n",
            f"{lightning_merge.__doc__}\n\ncommands:",
            *summaries,
            "\nRun 'lightning-merge COMMAND --help' for a command's options.",
            f"\n--config also takes the name of a shipped config:\n  {', '.join(shipped_configs())}",
        ]
    )


def _parser(function: Callable[..., Any]) -> _Parser:
    parameters = inspect.signature(function).parameters
    methods = "\n".join(["methods:", *(f"  {name:<17}{entry.summary}" for name, entry in METHODS.items())])
    parser = _Parser(
        prog=f"lightning-merge {function.__name__}",
        usage="%(prog)s [--config FILE.yaml] [--print_config] [options]",
        epilog=methods if "method" in parameters else None,
        formatter_class=_Formatter,
        allow_abbrev=False,
    )
    parser.add_argument(
        "--config", help="A YAML file of these options, or a shipped config's name. Options on the command line win."
    )
    parser.add_argument("--print_config", action="store_true", help="Print the options as YAML and exit.")
    parser.add_function_arguments(function, skip=set(_OPEN_GROUPS))
    for name in (each for each in parameters if each in _OPEN_GROUPS):
        parser.add_argument(f"--{name}", help=_OPEN_GROUPS[name])
    return parser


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


def _set_in_group(config: dict[str, Any], key: str, value: Any) -> None:
    group, _, setting = key.partition(".")
    if group == "method":
        current = method_settings(config["method"])
        if not setting:
            chosen = method_settings(value)
            # A config's settings belong to the config's method, not to one that replaces it.
            config[group] = {**current, **chosen} if chosen["name"] == current["name"] else chosen
            return
        setting = setting.removeprefix("init_args.").replace("class_path", "name")
    else:
        current = config.get(group) or {}
    outer, _, inner = setting.partition(".")
    if inner and outer in _OPEN_GROUPS and isinstance(current, dict):  # as in --finetune.trainer.max_epochs
        nested = {outer: current.get(outer) or {}}
        _set_in_group(nested, setting, value)
        setting, value = outer, nested[outer]
    update = {setting: value} if setting else value
    require(isinstance(update, dict) and isinstance(current, dict), f"Set {group} as --{group}.KEY VALUE.")
    config[group] = {**current, **update}


def _gather(function: Callable[..., Any], options: dict[str, list[str]]) -> dict[str, Any]:
    """The config files' options, overlaid with the command line's."""
    parameters = inspect.signature(function).parameters
    config = {name: parameters[name].default for name in _OPEN_GROUPS if name in parameters}
    for name in options.pop("config", []):
        for key, value in read_config(name).items():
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
        if group not in parameters or (group != key and group not in _OPEN_GROUPS):
            raise unknown("option", f"--{key}", [f"--{name}" for name in parameters])
        if not values and isinstance(parameters[group].default, bool):
            values = ["true"]
        require(values, f"--{key} needs a value.")
        if group in _OPEN_GROUPS:
            parsed = [parse_yaml(value, f"--{key}", key) for value in values]
            _set_in_group(config, key, parsed[0] if len(parsed) == 1 else parsed)
        else:
            require(key in _LISTS or len(values) == 1, f"--{key} takes one value, not {values}. Quote any spaces.")
            config[key] = values if key in _LISTS else values[0]
    return config


def parse(command: str, arguments: Sequence[str]) -> dict[str, Any]:
    """The keyword arguments that a command line gives to a command's function."""
    function = getattr(lightning_merge, command)
    config = _gather(function, _split_options(arguments))
    groups = {name: config.pop(name) for name in _OPEN_GROUPS if name in config}
    parameters = inspect.signature(function).parameters
    for name, parameter in parameters.items():
        required = parameter.default is parameter.empty
        require(not required or config.get(name) is not None, f"{command} needs --{name}. See --help.")
    parsed = _parser(function).parse_object(config)
    return {name: groups[name] if name in groups else parsed[name] for name in parameters}


def _print_config(command: str, arguments: Sequence[str]) -> None:
    function = getattr(lightning_merge, command)
    parameters = inspect.signature(function).parameters
    config = _gather(function, _split_options(arguments))
    if command == "merge":
        config["method"] = describe_method(build_method(config["method"]))
    defaults = {name: None if value.default is value.empty else value.default for name, value in parameters.items()}
    for name in config.keys() - _OPEN_GROUPS.keys() - _LISTS:
        if isinstance(config[name], str) and isinstance(defaults[name], int | float):
            config[name] = parse_yaml(config[name], f"--{name}")
    print(yaml.safe_dump({**defaults, **config}, sort_keys=False, allow_unicode=True), end="")


def _run(arguments: Sequence[str]) -> None:
    if not arguments or arguments[0] in ("-h", "--help"):
        return print(_overview())
    command, *rest = arguments
    if command == "--version":
        return print(lightning_merge.__version__)
    if command not in COMMANDS:
        raise unknown("command", command, COMMANDS)
    function = getattr(lightning_merge, command)
    if {"-h", "--help"} & set(rest):
        return _parser(function).print_help()
    if "--print_config" in rest:
        return _print_config(command, [argument for argument in rest if argument != "--print_config"])
    options: Mapping[str, Any] = parse(command, rest)
    quieten_libraries()
    function(**options)


def main(arguments: Sequence[str] | None = None) -> None:
    if arguments is None:
        tune_process()
    with reported_errors():
        _run(sys.argv[1:] if arguments is None else arguments)
