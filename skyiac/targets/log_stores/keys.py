"""Reads a log store's `credentials_file`, whose key is sent to the head node alone."""

from contextlib import suppress
from pathlib import Path

from skyiac.errors import SkyiacError
from skyiac.spec.files import read_text
from skyiac.targets.log_stores.registry import store_named

_LARGEST_BYTES = 8 << 10


def key_path(written: str, base: Path) -> Path:
    with suppress(RuntimeError):  # the path starts with ~USER, and there is no such user
        return base / Path(written).expanduser()
    return base / written


def read_key(store_name: str, path: Path) -> str:
    store = store_named(store_name)
    try:
        if any(personal.exists() and personal.samefile(path) for personal in store.personal_files()):
            raise ValueError(
                f"holds your own credentials, which never go to a node. Make a key that has only {store.needs}."
            )
        if path.stat().st_size > _LARGEST_BYTES or not path.is_file():
            raise ValueError("is not a key's file. Name the file that holds the key.")
        return store.key_in(read_text(path, str(path), []))
    except OSError as error:
        raise SkyiacError(f"{path} cannot be read: {error.strerror}. Put the key there, or name its file.") from None
    except ValueError as error:
        raise SkyiacError(f"{path} {error}") from None
