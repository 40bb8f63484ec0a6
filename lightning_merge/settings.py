"""Turns settings that users type into checked values and objects."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

from lightning_merge.errors import UserError, require, unknown

T = TypeVar("T")

_UNITS = {"K": 1, "M": 2, "G": 3, "T": 4}


def build(cls: type[T], settings: Mapping[str, Any], what: str, **fixed: Any) -> T:
    """An instance of `cls`, with `settings` converted to the types in its signature. `fixed` passes unchecked."""
    return cls(**{**fixed, **typed_options(cls, settings, what)})


def typed_options(
    target: Callable[..., Any], settings: Mapping[str, Any], what: str, untyped: Collection[str] = ()
) -> dict[str, Any]:
    """`settings` converted to the types in a class's or function's signature."""
    from jsonargparse import ArgumentError, ArgumentParser

    known = list(inspect.signature(target).parameters)
    for key in settings:
        if key not in known:
            raise unknown(f"{what} setting", str(key), known)
    typed = {key: value for key, value in settings.items() if key not in untyped}
    if not typed:
        return dict(settings)
    parser = ArgumentParser(exit_on_error=False)
    add: Any = parser.add_class_arguments if inspect.isclass(target) else parser.add_function_arguments
    add(target, skip=set(known) - set(typed), fail_untyped=False)
    try:
        parsed = parser.instantiate(parser.parse_object(typed))
    except ArgumentError as error:
        raise UserError(f"Bad {what} setting: {' '.join(str(error).split())}") from error
    return {**settings, **{key: parsed[key] for key in typed}}


def parse_bytes(size: int | str, what: str) -> int:
    """Bytes in a size such as 4GB, 512MiB or 1000000."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([KMGT])(I?))?B?", str(size).strip().upper())
    if match is None:
        raise UserError(f"{what}: '{size}' is not a size. Write it like 4GB or 512MiB.")
    number, unit, binary = match.groups()
    count = int(float(number) * ((1024 if binary else 1000) ** _UNITS[unit] if unit else 1))
    require(count > 0, f"{what} must be above zero.")
    return count


def require_positive(**values: float | None) -> None:
    for name, value in values.items():
        require(value is None or value > 0, f"--{name} must be above zero, not {value}.")


def named_values(
    given: Sequence[str] | Mapping[str, Any] | None,
    option: str,
    names: Sequence[str],
    convert: Callable[[Any], Any] = str,
) -> dict[str, str]:
    """An option written as NAME=VALUE …, where each NAME is a task. With one task, VALUE alone will do."""
    if not isinstance(given, Mapping):
        entries = [str(each) for each in ([given] if isinstance(given, str) else given or ())]
        require(
            len(names) == 1 or all("=" in each for each in entries),
            f"Write --{option} as NAME=VALUE, for {', '.join(names)}.",
        )
        given = {(each.partition("=")[0] if "=" in each else names[0]): each.split("=", 1)[-1] for each in entries}
    for name in given:
        if name not in names:
            raise unknown(f"task in --{option}:", name, names)
    return {name: str(convert(value)) for name, value in given.items()}


def check_task_name(name: str) -> str:
    """Task names become folder names, so they must be plain on every file system."""
    require(
        re.fullmatch(r"\w[\w.+ -]{0,99}", name) and ".." not in name and name[-1] not in ". ",
        f"'{name}' cannot be a task name. Use up to 100 letters, digits, '_', '-', '+' or single dots, as in cola=DIR.",
    )
    return name
