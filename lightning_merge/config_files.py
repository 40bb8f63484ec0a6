"""Reads YAML configs: the user's own, and by name those that come with the package."""

from pathlib import Path
from typing import Any

import yaml

from lightning_merge.errors import UserError, require, unknown

_SHIPPED = Path(__file__).parent / "configs"


def parse_yaml(text: str | bytes, origin: object) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        raise UserError(f"{origin} is not valid YAML: {' '.join(str(error).split())}") from error


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """YAML keeps the last of two equal keys, which would drop a row or an expert without a word."""
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.value != "<<"):
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' stands twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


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
    return _patch(_read(str(config.pop("extends")), path.parent, (*readers, path.resolve())), config)


def _patch(under: Any, over: Any) -> Any:
    """Mappings combine key by key, and null removes a key."""
    if not isinstance(under, dict) or not isinstance(over, dict):
        return over
    patched = under | {key: _patch(under.get(key), value) for key, value in over.items()}
    return {key: value for key, value in patched.items() if not (key in under and over.get(key, ...) is None)}
