"""Where skyiac keeps things on this machine."""

import os
from pathlib import Path

import platformdirs


def home() -> Path:
    """The folder for what must not be lost, such as the default state and the nodes that run on this machine."""
    return _folder("SKYIAC_HOME", platformdirs.user_data_dir("skyiac"))


def ensure_home() -> Path:
    """Returns `home()`, after creating it if necessary. Only its owner may enter it, since it holds keys and state."""
    folder = home()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def cache() -> Path:
    """The folder for what can be fetched or computed again."""
    return _folder("SKYIAC_CACHE", platformdirs.user_cache_dir("skyiac"))


def _folder(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or default).expanduser().resolve()
