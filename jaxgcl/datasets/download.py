"""Finding a data file: in `JAXGCL_DATA`, in the cache, or upstream."""

import functools
import hashlib
import logging
import os
import time
import tomllib
import zipfile
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Any

lazy import pooch
lazy import requests

from jaxgcl.cache import get_cache_directory
from jaxgcl.serialization.atomic_write import write_files

_MAX_ATTEMPTS, _MAX_WAIT_SECONDS = 4, 30
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_log = logging.getLogger(__name__)


def fetch(folder: str, name: str) -> Path:
    """Return the path of an upstream file, downloading and verifying it if need be."""
    if (root := os.environ.get("JAXGCL_DATA")) and (local := Path(root, folder, name)).is_file():
        return local

    source = sources()[folder]
    if name in source.get("members", ()):
        return _extract_member(
            fetch(folder, *source["blobs"]), name, get_cache_directory() / folder
        )
    url, expected = source["url"] + name, source["blobs"][name]
    cached = get_cache_directory() / folder / name
    if cached.is_file() and blob_id(cached) == expected:
        return cached

    def download(url: str, temporary: str, _: Any) -> None:
        _request_with_retries(lambda: pooch.HTTPDownloader(timeout=30)(url, temporary, None))
        if blob_id(Path(temporary)) != expected:
            raise OSError("its checksum is wrong")

    _log.info("Downloading %s", url)
    cached.unlink(missing_ok=True)
    # Pooch cannot compute blob ids, and would print advice about the hash that it was not given.
    logger = pooch.get_logger()
    was_disabled, logger.disabled = logger.disabled, True
    try:
        pooch.retrieve(url, None, cached.name, cached.parent, downloader=download)
    except OSError as error:
        cause = error if type(error) is OSError else type(error).__name__
        raise ValueError(
            f"Could not download {url} ({cause}). Fetch it by hand and save it as {cached}."
        ) from None
    finally:
        logger.disabled = was_disabled
    return cached


def _extract_member(archive_path: Path, name: str, directory: Path) -> Path:
    """Write the file `name`, from any depth of a zip archive, into `directory`."""
    with zipfile.ZipFile(archive_path) as archive:
        members = {Path(member).name: member for member in archive.namelist()}
        write_files({directory / name: archive.read(members[name])})
    return directory / name


def _request_with_retries(request: Callable[[], object]) -> None:
    """Make a request, and again after a wait if the connection fails or the server is busy."""
    for attempt in range(1, _MAX_ATTEMPTS + 1):
        try:
            request()
            return
        except requests.RequestException as error:
            cause, retry_after, is_transient = type(error).__name__, "", True
            if (response := error.response) is not None:
                cause = f"HTTP {response.status_code} {response.reason}"
                retry_after = response.headers.get("Retry-After", "")
                is_transient = response.status_code in _TRANSIENT_STATUSES
            if not is_transient or attempt == _MAX_ATTEMPTS:
                raise OSError(cause + f", {attempt} times" * (attempt > 1)) from None
            wait = int(retry_after) if retry_after.isdecimal() else 2 ** (attempt - 1)
            _log.info("The download failed (%s). Trying again.", cause)
            time.sleep(min(wait, _MAX_WAIT_SECONDS))


def blob_id(path: Path) -> str:
    """Compute the id that Git gives a file's content."""
    content = path.read_bytes()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


@functools.cache
def sources() -> dict[str, Any]:
    """Return each folder's upstream address, at a fixed commit, and its files' blob ids."""
    return tomllib.loads(resources.files(__package__).joinpath("sources.toml").read_text("utf-8"))
