"""Finds transformers' class for a head."""

from typing import Any

import transformers


def class_for(auto_class: str, config: Any) -> Any:
    """The class that, say, AutoModelForTokenClassification builds for a config. None if it has none."""
    mapping = getattr(transformers, auto_class)._model_mapping
    if type(config) not in mapping:  # its get() also finds classes that the Auto class refuses
        return None
    found = mapping[type(config)]
    return found[0] if isinstance(found, tuple) else found
