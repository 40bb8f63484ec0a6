"""A recipe's keys. Any other is refused by name."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BeforeValidator, Field

from lightning_merge.errors import UserError, require, unknown

Dtype = Literal["float32", "bfloat16", "float16"]
Parameters = Annotated[dict[str, Any], BeforeValidator(lambda value: {} if value is None else value)]


def _as_text(reference: Any) -> Any:
    """PATH[@REVISION][+LORA], which mergekit also writes out as {model: {path, revision}, lora: {path}}."""
    if not isinstance(reference, Mapping):
        return str(reference) if isinstance(reference, int | float) else reference
    known = ("path", "revision") if "path" in reference else ("model", "lora")
    for key in (key for key, value in reference.items() if key not in known and value is not None):
        raise ValueError(f"the key '{key}' is not supported")
    parts = (_as_text(reference[key]) for key in known if reference.get(key))
    return ("@" if "path" in reference else "+").join(parts)


Reference = Annotated[str, BeforeValidator(_as_text), Field(min_length=1)]


class Strict(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")


class Model(Strict):
    model: Reference
    parameters: Parameters = {}


class Source(Model):
    layer_range: tuple[int, int]


class Slice(Strict):
    sources: list[Source] = Field(min_length=1)
    parameters: Parameters = {}


class TokenSource(Strict):
    kind: Literal["model_token", "zero"]
    model: Reference | None = None
    token: str | None = None
    token_id: int | None = None


class Token(Strict):
    source: TokenSource | Reference | None = None
    force: bool = False


class Tokenizer(Strict):
    source: Reference = "union"
    tokens: Annotated[dict[str, Token], BeforeValidator(lambda value: value or {})] = {}
    pad_to_multiple_of: pydantic.PositiveInt | None = None


class Recipe(Strict):
    merge_method: str
    models: list[Model] | None = None
    slices: list[Slice] | None = None
    base_model: Reference | None = None
    parameters: Parameters = {}
    dtype: Dtype | None = None
    out_dtype: Dtype | None = None
    tokenizer: Tokenizer | None = None
    tokenizer_source: Reference | None = None
    chat_template: str | None = None
    name: str | None = None  # only a label, which many published recipes have

    @classmethod
    def parse(cls, content: Mapping[str, Any]) -> Self:
        try:
            recipe = cls.model_validate(content)
        except pydantic.ValidationError as error:
            # A misspelt key also makes the right one missing, and is the better message.
            first = max(error.errors(), key=lambda each: each["type"] == "extra_forbidden")
            *path, key = map(str, first["loc"])
            if first["type"] == "extra_forbidden":
                keys = () if path else cls.model_fields
                raise unknown(
                    f"or unsupported key in the recipe{' under ' * bool(path)}{'.'.join(path)}:", key, keys
                ) from error
            raise UserError(
                f"In the recipe, {'.'.join([*path, key])}: {first['msg'].removeprefix('Value error, ')}."
            ) from error
        require(bool(recipe.models) != bool(recipe.slices), "A recipe needs either 'models' or 'slices', and not both.")
        require(
            not (recipe.tokenizer and recipe.tokenizer_source),
            "Give the recipe 'tokenizer' or 'tokenizer_source', and not both.",
        )
        if recipe.tokenizer_source:
            recipe.tokenizer = Tokenizer(source=recipe.tokenizer_source.removeprefix("model:"))
        return recipe

    @property
    def parts(self) -> list[tuple[list[Model], dict[str, Any]]]:
        """Each slice's sources and parameters. Whole models are one slice."""
        return (
            [(list(each.sources), each.parameters) for each in self.slices]
            if self.slices
            else [(self.models or [], {})]
        )
