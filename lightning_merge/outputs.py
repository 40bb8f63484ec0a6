"""Every output follows one rule: we replace only what we wrote, and never an input."""

import glob
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lightning_merge.errors import UserError, require
from lightning_merge.ownership import OutputKind, foreign_files, kind_of, write_manifest
from lightning_merge.storage import FORMAT_VERSION, read_json, write_json, writing

_RUN_FILE = "run.json"
_STAGED_NAMES = (_RUN_FILE, "work-*", "model", "output", "replaced", "*.ckpt", "best.safetensors", ".*")


def resolve_output(path: str | Path, option: str) -> Path:
    require(str(path).strip(), f"{option} is empty. Give a path.")
    resolved = Path(os.path.realpath(Path(path).expanduser()))
    require(
        not any(map(os.path.islink, (resolved, *resolved.parents))),
        f"{option} {path} goes through a loop of symbolic links. Choose another path.",
    )
    require(resolved.name, f"{option} {path} is the root of the file system. Choose another path.")
    return resolved


def _places_of(path: str | Path) -> Iterator[Path]:
    """Where an input lies, and every place that its symbolic links pass through."""
    place, seen = Path(path).expanduser().absolute(), set()
    while (place := Path(os.path.realpath(place.parent), place.name)) not in seen:
        seen.add(place)
        yield Path(os.path.normpath(place))
        if os.path.islink(place):  # noqa: PTH114
            place = place.parent / place.readlink()


def _require_apart(outputs: Iterable[Path], inputs: Iterable[str | Path], named: str) -> None:
    for source in inputs:
        require(
            not any(place.is_relative_to(output) for place in _places_of(source) for output in outputs),
            f"{named} is, or holds, the input {source}. Inputs are never overwritten: choose another path.",
        )


class _Lock:
    """Lets one run at a time write a path."""

    def __init__(self, path: Path) -> None:
        self._path, self._file = path, path.with_name(f".{path.name}.lock")
        self._lock: FileLock | None = None

    @property
    def held(self) -> bool:
        return self._lock is not None

    def acquire(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self._file)
        try:
            lock.acquire(timeout=0)
        except Timeout as error:
            raise UserError(f"Another run is writing {self._path}. Wait for it, or choose another path.") from error
        self._lock = lock

    def release(self) -> None:
        if self._lock is not None:
            with suppress(OSError):
                self._file.unlink()
            self._lock.release()
            self._lock = None


@contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Refuses if another run is inside this block for the same path."""
    lock = _Lock(path)
    with writing(path):
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


class OutputFile:
    """A file that may replace an earlier one only if `is_ours` recognises it, or it is empty."""

    def __init__(
        self, path: str | Path, option: str, is_ours: Callable[[Path], bool], inputs: Iterable[str | Path]
    ) -> None:
        self.path, self._named, self._is_ours = resolve_output(path, option), f"{option} {path}", is_ours
        _require_apart([self.path], inputs, self._named)
        self._check_free()

    def _check_free(self) -> None:
        with writing(self.path):
            require(not self.path.is_dir(), f"{self._named} is a folder. Choose a file.")
            require(
                not self.path.exists()
                or (self.path.is_file() and (not self.path.stat().st_size or self._is_ours(self.path))),
                f"{self._named} exists, and this command did not write it. Choose another file, or delete that one.",
            )

    @contextmanager
    def claim(self) -> Iterator[Path]:
        """Keeps other runs off the file while it is written, and removes what a killed run left."""
        with exclusive(self.path), writing(self.path):
            self._check_free()
            for leftover in self.path.parent.glob(f".{glob.escape(self.path.name)}.[0-9]*.partial"):
                leftover.unlink()
            yield self.path


class OutputFolder:
    """An output folder. It is built in a hidden sibling, the staging folder, and renamed when complete."""

    def __init__(self, out: str | Path, kind: OutputKind, overwrite: bool, inputs: Iterable[str | Path] = ()) -> None:
        self.path, self.kind, self.overwrite = resolve_output(out, "--out"), kind, overwrite
        self.staging = self.path.with_name(f".{self.path.name}.partial")
        self._lock = _Lock(self.path)
        with writing(self.path):
            _require_apart([self.path, self.staging], inputs, f"--out {out}")
            self._check_free()

    def _check_free(self) -> None:
        if not self.path.exists():
            return
        require(self.path.is_dir(), f"--out {self.path} is a file. Choose a folder.")
        if not any(self.path.iterdir()):
            return
        found = kind_of(self.path)
        require(
            found is not None,
            f"--out {self.path} exists, and holds files but no model of ours. We replace only what we wrote: "
            "choose another folder.",
        )
        require(self.overwrite, f"--out {self.path} exists. Pass --overwrite to replace it, or choose another folder.")
        require(
            found is self.kind,
            f"--out {self.path} holds {found}, which --overwrite does not replace with {self.kind}. Choose another folder.",
        )
        foreign = foreign_files(self.path)
        require(
            not foreign,
            f"--out {self.path} holds files that we did not write, and --overwrite would delete them: "
            f"{', '.join(foreign[:5])}. Move them, or choose another folder.",
        )

    def acquire(self) -> None:
        with writing(self.path):
            self._lock.acquire()
            self._check_free()
            self.staging.mkdir(exist_ok=True)
            for entry in self.staging.iterdir():
                require(
                    any(fnmatchcase(entry.name, pattern) for pattern in _STAGED_NAMES),
                    f"{self.staging} is where --out is built, and it holds {entry.name}, which we did not write. Move that.",
                )

    def _earlier_run(self) -> dict[str, Any] | None:
        with suppress(UserError):
            return read_json(self.staging / _RUN_FILE)
        return None

    def continues(self, identity: Mapping[str, Any]) -> bool:
        """Whether the staging folder belongs to a run with these inputs and settings. Any rank may ask, at any time."""
        return self._earlier_run() == _as_stored(identity)

    def claim(self, identity: Mapping[str, Any], saved_work: str) -> None:
        """Ties the staging folder to one set of inputs and settings. `saved_work` is a glob for what is worth keeping."""
        identity = _as_stored(identity)
        earlier = self._earlier_run() if any(self.staging.glob(saved_work)) else None
        if earlier == identity:
            return
        if earlier is not None and not self.overwrite:
            changed = ", ".join(key for key in identity if earlier.get(key) != identity[key])
            raise UserError(
                f"{self.staging} holds an unfinished run with other {changed}. "
                "Repeat that run's command to finish it, or pass --overwrite to start again."
            )
        shutil.rmtree(self.staging)
        write_json(self.staging / _RUN_FILE, identity)

    def publish(self, folder: Path) -> None:
        """Moves `folder`, which lies in the staging folder, to the final name."""
        with writing(self.path):
            write_manifest(folder, self.kind)
            for file in filter(Path.is_file, folder.rglob("*")):
                with file.open("r+b") as handle:
                    os.fsync(handle.fileno())
            self._check_free()
            if self.path.exists():
                shutil.rmtree(self.staging / "replaced", ignore_errors=True)
                self.path.rename(self.staging / "replaced")
            folder.rename(self.path)
            shutil.rmtree(self.staging)
        self.release()

    def release(self) -> None:
        if self._lock.held:
            with suppress(OSError):
                self.staging.rmdir()
            self._lock.release()

    @contextmanager
    def build(self) -> Iterator[Path]:
        """For work with nothing to resume: yields an empty folder and publishes it on success."""
        folder = self.staging / "output"
        try:
            self.acquire()
            try:
                with writing(self.path):
                    shutil.rmtree(folder, ignore_errors=True)
                    folder.mkdir()
                    yield folder
                self.publish(folder)
            finally:
                shutil.rmtree(folder, ignore_errors=True)
        finally:
            self.release()


def _as_stored(identity: Mapping[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps({"format_version": FORMAT_VERSION, **identity}))
