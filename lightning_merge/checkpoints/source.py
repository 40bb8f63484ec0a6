"""Finds a checkpoint's files, on disk or on the Hugging Face Hub."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lightning_merge.checkpoints.side_files import MODULES_FILE, module_folders
from lightning_merge.checkpoints.task_record import FINGERPRINT_FILE
from lightning_merge.checkpoints.tensor_files import ADAPTER_NAMES, WEIGHT_NAMES
from lightning_merge.errors import UserError, first_line, require

_HUB_ID = re.compile(r"(?P<repository>\w[\w.-]*(?:/[\w.-]+)?)(?P<subfolder>(?:/\w[\w.-]*)*)(?:@(?P<revision>.+))?")
_SMALL_FILES = (
    "*.json",
    "*.txt",
    "*.model",
    "*.model.v*",
    "*.spm",
    "*.codes",
    "*.jinja",
    "*.tiktoken",
    "*.py",
    "LICENSE*",
    "NOTICE*",
)
# With the configs, because the client complains if nothing matches.
_SMALL_FOLDERS = ("config.json", "adapter_config.json", "additional_chat_templates/*", "*_tokenizer/*")
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pth", ".pt", ".ckpt")


@dataclass(frozen=True)
class Source:
    label: str  # a Hub id, or an absolute path
    folder: Path
    weights: Path
    revision: str | None = None
    is_folder: bool = True  # False where the user named the weight file

    @property
    def default_name(self) -> str:
        path = Path(self.label)
        return re.sub(r"[^\w.+ -]", "_", path.stem if path.suffix in WEIGHT_SUFFIXES else path.name)

    @property
    def pinned(self) -> str:
        """A reference that finds exactly these files again."""
        return f"{self.label}@{self.revision}" if self.revision else self.label


def find_source(reference: str | Path) -> Source:
    require(str(reference), "A checkpoint's path is empty. Write name=DIR with no space after the '='.")
    path = Path(reference).expanduser().absolute()
    if path.is_file():
        require(
            path.suffix in WEIGHT_SUFFIXES or path.name in WEIGHT_NAMES,
            f"{reference} is not a weight file. Give the model's folder, or a {', '.join(WEIGHT_SUFFIXES)} file.",
        )
        return Source(str(path), path.parent, path, is_folder=False)
    if path.is_dir():
        return Source(str(path.resolve()), path, _weights_in(path, reference))
    match = _HUB_ID.fullmatch(str(reference))
    if match is None or path.suffix in WEIGHT_SUFFIXES:
        raise UserError(f"{reference} does not exist. Check the path.")
    subfolder = match["subfolder"].removeprefix("/")
    snapshot = _download(match["repository"], subfolder, match["revision"])
    folder = snapshot / subfolder
    return Source(
        match["repository"] + match["subfolder"], folder, _weights_in(folder, reference), revision=snapshot.name
    )


def find_folder_with(file: str, reference: str | Path) -> Path | None:
    """The folder that a path or Hub id names, if it holds this file. A repository that does is downloaded whole."""
    path, match = Path(reference).expanduser(), _HUB_ID.fullmatch(str(reference))
    if path.exists() or match is None or "/" not in match["repository"] or match["subfolder"]:
        return path if (path / file).exists() else None

    from huggingface_hub import hf_hub_download, snapshot_download

    try:
        hf_hub_download(match["repository"], file, revision=match["revision"])
    except Exception:  # whatever is wrong with the repository, opening it as a checkpoint will say
        return None
    try:
        return Path(snapshot_download(match["repository"], revision=match["revision"]))
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        raise UserError(f"{reference} could not be downloaded ({first_line(error)}). Run the command again.") from error


def _find_weights(folder: Path) -> Path | None:
    return next((folder / name for name in (*ADAPTER_NAMES, *WEIGHT_NAMES) if (folder / name).exists()), None)


def _weights_in(folder: Path, reference: str | Path) -> Path:
    weights = _find_weights(folder)
    if weights is None:
        raise UserError(
            f"{reference} holds no weights: none of {', '.join(WEIGHT_NAMES)}. "
            "Give the folder that save_pretrained wrote, or the weight file itself."
        )
    return weights


def _download(repository: str, subfolder: str, revision: str | None) -> Path:
    """The snapshot's folder, with the model's own files and none of the repository's other formats."""
    from huggingface_hub import snapshot_download

    prefix = f"{subfolder}/" if subfolder else ""

    def fetch(patterns: Iterable[str], nested: bool) -> Path:
        wanted, deeper = [prefix + pattern for pattern in patterns], None if nested else f"{prefix}*/*"
        return Path(snapshot_download(repository, revision=revision, allow_patterns=wanted, ignore_patterns=deeper))

    try:
        snapshot = fetch(
            [*_SMALL_FILES, "model*.safetensors", "adapter_model.safetensors", FINGERPRINT_FILE], nested=False
        )
        if ".safetensors" not in (_find_weights(snapshot / subfolder) or Path()).name:
            fetch(["*_model*.bin"], nested=False)
        modules = snapshot / subfolder / MODULES_FILE
        fetch(
            [*_SMALL_FOLDERS, *(f"{each}/*" for each in (module_folders(modules) if modules.exists() else ()))],
            nested=True,
        )
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        if (cached := _cached_snapshot(repository, prefix, revision)) is not None:
            return cached
        raise UserError(
            f"{repository}{subfolder and '/'}{subfolder} is not a path here, and the Hugging Face Hub did not give it "
            f"({first_line(error)}). Check the spelling; run 'hf auth login' for a private model; offline, give a local folder."
        ) from error
    return snapshot


def _cached_snapshot(repository: str, prefix: str, revision: str | None) -> Path | None:
    """Finds a model in the Hub's cache when offline. The files that from_pretrained fetched are enough for us."""
    from huggingface_hub import try_to_load_from_cache

    for name in (*ADAPTER_NAMES, *WEIGHT_NAMES):
        with suppress(ValueError):  # not a repository's name
            if isinstance(found := try_to_load_from_cache(repository, prefix + name, revision=revision), str):
                return Path(found.removesuffix(str(Path(prefix + name))))
    return None
