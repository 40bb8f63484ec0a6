"""The commands, their parsers and their --help."""

from collections.abc import Callable
from inspect import signature
from typing import Any, NoReturn

from jsonargparse import ArgumentParser, DefaultHelpFormatter

from lightning_merge.commands.align import align
from lightning_merge.commands.evaluate import evaluate
from lightning_merge.commands.export import export
from lightning_merge.commands.finetune import finetune
from lightning_merge.commands.gmerge import gmerge
from lightning_merge.commands.inspect import inspect
from lightning_merge.commands.merge import merge
from lightning_merge.commands.predict import predict
from lightning_merge.commands.pretrain import pretrain
from lightning_merge.commands.upload import upload
from lightning_merge.config_files import shipped_configs
from lightning_merge.errors import UserError
from lightning_merge.methods import METHODS
from lightning_merge.studies.command import study

_FUNCTIONS: tuple[Any, ...] = (
    finetune,
    merge,
    align,
    evaluate,
    predict,
    export,
    upload,
    inspect,
    gmerge,
    pretrain,
    study,
)
COMMANDS = {function.__name__: function for function in _FUNCTIONS}

# Arguments whose keys belong to a class that is slow to import. They are checked when that class is built.
OPEN_GROUPS = {
    "method": "A name from the list below, or the import path of your own class. Set it up with --method.KEY VALUE; "
    "--print_config shows its keys. --method.dare P and --method.boost BETA work with any that needs no data.",
    "router": "G-Merging's router: --router.enabled false, --router.temperature T or --router.top_k K.",
    "trainer": "Any argument of Lightning's Trainer, as --trainer.KEY VALUE.",
    **{
        stage: f"Options for every {stage} step, as --{stage}.KEY VALUE."
        for stage in ("finetune", "merge", "gmerge", "align", "evaluate")
    },
}


def open_groups(function: Callable[..., Any]) -> list[str]:
    """Which of OPEN_GROUPS a command has. align is a group in study, but a flag in merge."""
    parameters = signature(function).parameters
    return [name for name, each in parameters.items() if name in OPEN_GROUPS and not isinstance(each.default, bool)]


class _Parser(ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise UserError(f"{' '.join(message.split())}\nSee '{self.prog} --help'.") from ex


class _Formatter(DefaultHelpFormatter):
    def _fill_text(self, text: str, width: int, indent: str) -> str:
        return text if text.startswith("methods:") else super()._fill_text(text, width, indent)


def overview() -> str:
    summaries = (f"  {name:<10}{function.__doc__.splitlines()[0]}" for name, function in COMMANDS.items())
    return "\n".join(
        [
            "usage: lightning-merge COMMAND [--config FILE.yaml] [--print_config] [options]\n",
            "Merge many fine-tuned experts into one multi-task model.\n\ncommands:",
            *summaries,
            "\nRun 'lightning-merge COMMAND --help' for a command's options.",
            f"\n--config also takes the name of a shipped config:\n  {', '.join(shipped_configs())}",
        ]
    )


def parser_for(function: Callable[..., Any]) -> _Parser:
    parameters = signature(function).parameters
    methods = "\n".join(["methods:", *(f"  {name:<18}{entry.summary}" for name, entry in METHODS.items())])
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
    parser.add_function_arguments(function, skip=set(open_groups(function)))
    for name in open_groups(function):
        parser.add_argument(f"--{name}", help=OPEN_GROUPS[name])
    return parser
