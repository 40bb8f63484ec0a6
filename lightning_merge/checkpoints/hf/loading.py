"""Makes a transformers network from its weights."""

from typing import Any


def load_network(network_class: Any, folder: Any = None, **options: Any) -> Any:
    # By default, a network on a GPU fetches kernels from the Hub, which fails offline and runs code that nobody asked for.
    return network_class.from_pretrained(folder, use_kernels=False, **options)
