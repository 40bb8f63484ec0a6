"""Turns a recipe into a base, experts and a method for our engine. No weights are read here."""

import json
from collections import Counter
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from lightning_merge.checkpoints.hf.assembled import AssembledCheckpoint, Piece, layer_counts, layer_of
from lightning_merge.checkpoints.hf.transformer import TransformerCheckpoint
from lightning_merge.checkpoints.opening import open_checkpoint, require_single_model
from lightning_merge.checkpoints.side_files import GENERATION_FILE, copy_files
from lightning_merge.errors import UserError, require, warn
from lightning_merge.recipes.chat_templates import choose_template, write_template
from lightning_merge.recipes.methods import REQUIRED, check_parameters, recipe_method, typed_settings
from lightning_merge.recipes.parameters import filters_in, look_up
from lightning_merge.recipes.schema import Model, Recipe, Source
from lightning_merge.recipes.vocabulary import VocabularyBuilder

RECIPE_FILE = "mergekit_config.yml"


class RecipeMerge:
    """The n-th expert is the n-th source of every slice, not counting the base."""

    def __init__(self, content: Mapping[str, Any], trust_remote_code: bool) -> None:
        self._content, self._trust, recipe = content, trust_remote_code, Recipe.parse(content)
        self._recipe, self._method, self._open = recipe, recipe_method(recipe.merge_method), cache(self._open_reference)
        levels = [
            recipe.parameters,
            *(level for models, own in recipe.parts for level in (own, *(each.parameters for each in models))),
        ]
        self._filters = {text for level in levels for text in filters_in(level)}
        check_parameters(recipe.merge_method, self._method, {key for level in levels for key in level})
        require(
            recipe.base_model or self._method.base != "needed",
            f"{recipe.merge_method} needs the recipe's 'base_model'.",
        )
        self._base = None if self._method.base == "unused" else recipe.base_model
        self._slices = [self._roles(models) for models, _ in recipe.parts]
        count = max(len(experts) for _, experts in self._slices)
        require(count, "The recipe has no model but its base. Add one to merge.")
        for number, (_, experts) in enumerate(self._slices, start=1):
            require(
                len(experts) in (0, count),
                f"Slice {number} merges {len(experts)} models, and another {count}. Give each as many.",
            )
        references = [recipe.base_model, *(each.model for models, _ in recipe.parts for each in models)]
        inputs = [self._open(each) for each in dict.fromkeys(references) if each]
        self._template = recipe.chat_template and choose_template(
            recipe.chat_template, [each.tokenizer for each in inputs]
        )
        base_model = self._open(recipe.base_model) if recipe.base_model else None
        self._builder = recipe.tokenizer and VocabularyBuilder(recipe.tokenizer, inputs, base_model, self._open)
        self.base = self._assemble([base for base, _ in self._slices], None)
        self.base.leads = bool(
            getattr(self.base.tokenizer, "chat_template", None)
        )  # a recipe's base is often the chat model
        self.experts: dict[str, TransformerCheckpoint] = {}
        for place in range(count):
            expert = self._assemble([experts[place] if experts else base for base, experts in self._slices], self.base)
            name = expert.source.default_name[:90].strip("._ -").replace("..", ".") or "model"
            self.experts[f"{name}-{place + 1}" if name.casefold() in map(str.casefold, self.experts) else name] = expert
        self.has_plain_inputs = not any(
            isinstance(each, AssembledCheckpoint) for each in (self.base, *self.experts.values())
        )
        self.dtype = recipe.out_dtype or recipe.dtype
        self.method = self._resolve()

    def _open_reference(self, reference: str) -> TransformerCheckpoint:
        model, plus, adapter = (reference, "", "") if Path(reference).exists() else reference.partition("+")
        checkpoint = (
            open_checkpoint(adapter, self._open(model), self._trust)
            if plus
            else open_checkpoint(model, None, self._trust)
        )
        if not isinstance(checkpoint, TransformerCheckpoint):
            raise UserError(f"{reference} is not a transformers model, which a recipe needs.")
        require_single_model(checkpoint)
        return checkpoint

    def _roles(self, models: list[Model]) -> tuple[Model, list[Model]]:
        """A slice's base and experts. A method without a base is given the first model as one, which changes nothing."""
        if self._base is None:
            return models[0], models
        base = next((each for each in models if each.model == self._base), None)
        others = [each for each in models if each is not base]
        return base or models[0].model_copy(update={"model": self._base, "parameters": {}}), others

    def _assemble(self, sources: list[Model], base: TransformerCheckpoint | None) -> TransformerCheckpoint:
        pieces = [self._piece(each) for each in sources]
        if len(pieces) == 1:
            checkpoint, layers = pieces[0]
            is_whole = layers is None or [len(layers)] == list(layer_counts(checkpoint).values())
            # An adapter's factors are relative to its own model, so over any other it must be added up first.
            is_direct = checkpoint.base in (None, base)
            if is_whole and is_direct and not self._builder:
                return checkpoint
        return AssembledCheckpoint(pieces, self._builder.build() if self._builder else None)

    def _piece(self, source: Model) -> Piece:
        checkpoint = self._open(source.model)
        if not isinstance(source, Source):
            return Piece(checkpoint)
        counts, (start, stop) = list(layer_counts(checkpoint).values()), source.layer_range
        require(
            len(counts) == 1, f"{checkpoint} has {len(counts)} stacks of layers, and slices need one. Use 'models'."
        )
        require(
            0 <= start < stop <= counts[0],
            f"layer_range [{start}, {stop}] does not fit {checkpoint}, whose layers are [0, {counts[0]}].",
        )
        return Piece(checkpoint, range(start, stop))

    def _places(self) -> dict[str, tuple[int, float, int | None]]:
        """For each tensor: its slice, its depth in that from 0 to 1, and its layer's number in it.

        As in mergekit, the last norm and the output layer belong to the last slice, but take a gradient's first value.
        """
        sizes: list[int] = []
        for number, (base, experts) in enumerate(self._slices, start=1):
            own = {len(self._piece(each).layers or ()) for each in (base, *experts)}
            require(
                len(own) == 1,
                f"The sources of slice {number} have {' and '.join(map(str, sorted(own)))} layers. Give each as many.",
            )
            sizes += own
        stacked = [(number, layer, size) for number, size in enumerate(sizes) for layer in range(size)]
        places: dict[str, tuple[int, float, int | None]] = {}
        counts, outside = layer_counts(self.base), (0, 0.0, None)
        for name in self.base.architecture.slots:
            if (found := layer_of(name)) and found[0] in counts:
                number, layer, size = stacked[found[1]] if stacked else (0, found[1], counts[found[0]])
                places[name], outside = (
                    (number, layer / (size - 1) if size > 1 else 1.0, layer),
                    (len(sizes) - 1, 0.0, None),
                )
            else:
                places[name] = outside
        return places

    def _values(self, key: str, number: int, depth: float, layer: int | None) -> dict[str, Any] | None:
        """The recipe's parameters for a tensor. None in a slice that has only the base."""
        levels, experts = [self._recipe.parts[number][1], self._recipe.parameters], self._slices[number][1]

        def value(name: str, default: Any, model: Model | None) -> Any:
            own, place = key, layer_of(key)
            if isinstance(model, Source) and place and layer is not None:  # a model's filters see its own numbering
                own = f"{place[0]}{model.layer_range[0] + layer}{place[2]}"
            found = look_up(name, [model.parameters, *levels] if model else levels, own, depth)
            require(
                found is not None or default is not REQUIRED,
                f"The recipe gives no '{name}' for {key}{f' of {model.model}' if model else ''}. Add one, or a value without a filter.",
            )
            require(
                model is None or not isinstance(found, str), f"In the recipe, '{name}' must be a number, not '{found}'."
            )
            return default if found is None else found

        if not experts:
            return None
        own = {
            name: [value(name, default, each) for each in experts] for name, default in self._method.per_model.items()
        }
        return own | {name: value(name, default, None) for name, default in self._method.shared.items()}

    def _resolve(self) -> dict[str, Any]:
        """The method, with the most common settings, and each other tensor's own."""
        slots, wanted = self.base.architecture.slots, {}
        for name, place in self._places().items():
            if name in self.base.specs and (values := self._values(slots[name].key, *place)) is not None:
                wanted[slots[name].key] = self._method.settings(values, slots[name].spec.transposed)
        if unmatched := sorted(text for text in self._filters if not any(text in key for key in wanted)):
            warn(
                f"The recipe's filters {', '.join(unmatched)} match no tensor. Names look like {list(wanted)[len(wanted) // 2]}."
            )
        fixed = {"relative": self._base is not None} if self._method.base == "optional" else {}
        settings = dict(
            zip(wanted, typed_settings(self._method, [own | fixed for own in wanted.values()]), strict=True)
        )
        usual = json.loads(Counter(map(json.dumps, settings.values())).most_common(1)[0][0])
        changes = {key: own for key, own in settings.items() if own != usual}
        return {"name": self._method.name, **usual, **({"per_tensor": changes} if changes else {})}

    def write_files(self, folder: Path) -> None:
        """What the recipe adds to the merged folder."""
        if self._builder and (own := self._builder.donor.other_files().get(GENERATION_FILE)):
            copy_files({GENERATION_FILE: own}, folder)  # its token ids are the tokenizer's
        if self._template:
            write_template(self._template, folder)
        (folder / RECIPE_FILE).write_text(
            yaml.safe_dump(dict(self._content), sort_keys=False, allow_unicode=True), encoding="utf-8"
        )
