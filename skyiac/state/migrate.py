"""Makes one store hold the state that another does."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from skyiac.state.backend import Backend
from skyiac.state.store import Store
from skyiac.uploads.hashes import hash_file

# Named one by one: a state may be kept in a home folder, whose .pulumi also holds logins and plugins.
_TREES = (".pulumi/stacks", ".pulumi/history", ".pulumi/backups", "skyiac/projects")
_LAYOUT = ".pulumi/meta.yaml"
_NOT_PLAIN_OBJECTS = re.compile(r"skyiac/projects/[^/]+/[^/]+/(lock$|logs/|outputs/|uploads/)|.*\.attrs$")
_AT_ONCE = 8


def mirror(source: Backend, destination: Backend) -> int:
    """Reads all on both sides, and returns how many things it had to change. So 0 is proof of a true copy."""
    here, there = source.store, destination.store

    def copy_object(key: str) -> bool:
        if (data := here.read(key)) is None or data == there.read(key):
            return False
        there.write(key, data)
        return True

    objects, folders = _objects(here), _folders(here)
    stale = (_objects(there) - objects) | (_folders(there) - folders)
    for key in stale:
        there.delete(key)
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        copied = sum(pool.map(copy_object, objects))
    # A store keeps its local copy of a folder for as long as it lives, so each folder gets stores of its own.
    return (
        len(stale) + copied + sum(_copy_folder(key, source.open_store(), destination.open_store()) for key in folders)
    )


def stack_keys(store: Store) -> list[str]:
    """Of every stack that has as much as a lock."""
    return _children(store, _children(store, ["skyiac/projects"]))


def _children(store: Store, keys: list[str]) -> list[str]:
    return [f"{key}/{name}" for key in keys for name in store.names(key)]


def _objects(store: Store) -> set[str]:
    return {_LAYOUT, *(key for tree in _TREES for key in store.keys(tree) if not _NOT_PLAIN_OBJECTS.match(key))}


def _folders(store: Store) -> set[str]:
    stacks = stack_keys(store)
    tasks = _children(store, [f"{stack}/{kind}" for stack in stacks for kind in ("logs", "outputs")])
    return set(filter(store.has_folder, _children(store, [*tasks, *(f"{stack}/uploads" for stack in stacks)])))


def _copy_folder(key: str, here: Store, there: Store) -> bool:
    original, copy = here.folder(key), there.folder(key)
    if original is None or (copy and _hashes(copy) == _hashes(original)):
        return False
    there.delete(key)
    with there.new_folder(key) as new:
        shutil.copytree(original, new, dirs_exist_ok=True)
    return True


def _hashes(folder: Path) -> dict[Path, str]:
    return {path.relative_to(folder): hash_file(str(path)) for path in folder.rglob("*") if path.is_file()}
