"""Downloads a file once, with pooch."""

from pathlib import Path

from lightning_merge.errors import UserError, first_line

_TIMEOUT_SECONDS = 60


def download(url: str, path: Path, advice: str, sha256: str | None = None) -> Path:
    """Returns `path`, downloading it if it is missing. `advice` tells an offline user what to do instead."""
    import pooch

    files = pooch.create(path.parent, "", registry={path.name: sha256}, urls={path.name: url})
    try:
        return Path(files.fetch(path.name, downloader=pooch.HTTPDownloader(timeout=_TIMEOUT_SECONDS)))
    except OSError as error:
        raise UserError(f"Cannot download {url} ({first_line(error)}). Offline, {advice}.") from error
    except ValueError as error:
        raise UserError(f"{url} does not have the expected checksum. Try again, or {advice}.") from error
