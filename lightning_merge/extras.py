"""Libraries that few users need, and that come with one of the package's extras."""

from importlib.util import find_spec

from lightning_merge.errors import require

_MODULES = {"excel": ("openpyxl",), "lora": ("peft",), "onnx": ("onnx", "onnxscript", "onnxruntime")}


def require_extra(extra: str, purpose: str) -> None:
    missing = [name for name in _MODULES[extra] if find_spec(name) is None]
    require(not missing, f"{purpose} needs {', '.join(missing)}. Run: pip install 'lightning-merge[{extra}]'")
