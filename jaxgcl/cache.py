"""The directory for downloads and compiled programs."""

import os
from pathlib import Path

import platformdirs


def get_cache_directory() -> Path:
    """Return `$JAXGCL_CACHE`, or else a directory in the user's cache."""
    return Path(os.environ.get("JAXGCL_CACHE") or platformdirs.user_cache_dir("jaxgcl"))
