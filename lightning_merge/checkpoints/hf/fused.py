"""Tensors that transformers fuses in memory and stores in pieces, such as a mixture's experts.

Canonical names are those of the pieces. Adapters, and checkpoints saved with save_original_format=False, refer to
the fused tensors instead, so this turns them into pieces.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from lightning_merge.specs import ALL_ROWS


class _Recipe(NamedTuple):
    sources: tuple[str, ...]
    rows: slice  # of each source
    piece: str  # its name among the pieces of those rows


class FusedTensors:
    def __init__(self, scheme: Any, canonical: Callable[[str], str]) -> None:
        self._scheme = scheme
        self.shapes = {name: tuple(value.shape) for name, value in scheme.fused.items()}
        self.recipes: dict[str, _Recipe] = {}  # by the piece's canonical name
        groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, value in scheme.fused.items():
            groups[name.rsplit(".", 2)[0]][name] = value.detach()  # q, k and v can be pieces of one stored tensor
        for group in groups.values():
            self.recipes |= {canonical(piece): recipe for piece, recipe in self._recipes(group).items()}

    def _recipes(self, group: Mapping[str, Tensor]) -> dict[str, _Recipe]:
        """A stack is taken apart one slice at a time, so that it is never in memory whole."""
        pieces = self._scheme.unfuse(group)
        recipes = {piece: _Recipe(tuple(group), ALL_ROWS, piece) for piece in pieces}
        is_stack = all(value.ndim == 3 for value in group.values()) and all(
            value.ndim == 2 for value in pieces.values()
        )
        if is_stack and len({name.rpartition(".")[0] for name in group}) == 1:
            first = self._scheme.unfuse({name: value[:1] for name, value in group.items()})
            for piece in pieces:
                parts = piece.split(".")
                place = max((at for at, part in enumerate(parts) if part.isdigit()), default=0)
                renumbered = ".".join([*parts[:place], "0", *parts[place + 1 :]])
                if renumbered in first:
                    recipes[piece] = _Recipe(tuple(group), slice(int(parts[place]), int(parts[place]) + 1), renumbered)
        return recipes

    def find(self, key: str) -> str | None:
        name = self._scheme.find_fused(key)
        return name if name in self.shapes else None

    def read(self, name: str, read_source: Callable[[str, slice], Tensor]) -> Tensor:
        sources, rows, piece = self.recipes[name]
        return self._scheme.unfuse({source: read_source(source, rows) for source in sources})[piece]
