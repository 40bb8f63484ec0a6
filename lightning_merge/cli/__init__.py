"""The `lightning-merge` program: each command is the exported function of the same name."""

import sys
from collections.abc import Sequence

from lightning_merge.cli.help import COMMANDS, overview, parser_for
from lightning_merge.cli.options import parse, print_config
from lightning_merge.errors import reported_errors, unknown
from lightning_merge.process import quieten_libraries, tune_process
from lightning_merge.version import VERSION


def _run(arguments: Sequence[str]) -> None:
    if not arguments or arguments[0] in ("-h", "--help"):
        return print(overview())
    command, *rest = arguments
    if command == "--version":
        return print(VERSION)
    if command not in COMMANDS:
        raise unknown("command", command, COMMANDS)
    function = COMMANDS[command]
    if {"-h", "--help"} & set(rest):
        return parser_for(function).print_help()
    if "--print_config" in rest:
        return print_config(command, [argument for argument in rest if argument != "--print_config"])
    options = parse(command, rest)
    quieten_libraries()
    function(**options)


def main(arguments: Sequence[str] | None = None) -> None:
    if arguments is None:
        tune_process()
    with reported_errors():
        _run(sys.argv[1:] if arguments is None else arguments)
