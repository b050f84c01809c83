"""Copies a whole state from one backend to another."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from skyiac.state.backend import Backend, child_keys, stack_keys
from skyiac.state.store import Store
from skyiac.uploads.hashes import hash_file

# The trees are listed explicitly, because a state may be in a home folder whose .pulumi also holds logins and plugins.
_TREES = (".pulumi/stacks", ".pulumi/history", ".pulumi/backups", "skyiac/projects")
_LAYOUT = ".pulumi/meta.yaml"
_NOT_PLAIN_OBJECTS = re.compile(r"skyiac/projects/[^/]+/[^/]+/(lock$|logs/|outputs/|uploads/)|.*\.attrs$")
_MAX_CONCURRENT_COPIES = 8


def mirror(source: Backend, destination: Backend) -> int:
    """Makes the destination equal to the source, and returns the number of objects and folders that it changed.

    It reads everything on both sides, so a result of 0 proves that the copy is exact.
    """
    source_store, destination_store = source.store, destination.store

    def copy_object(key: str) -> bool:
        if (data := source_store.read(key)) is None or data == destination_store.read(key):
            return False
        destination_store.write(key, data)
        return True

    objects, folders = _objects(source_store), _folders(source_store)
    stale = (_objects(destination_store) - objects) | (_folders(destination_store) - folders)
    for key in stale:
        destination_store.delete(key)
    with ThreadPoolExecutor(_MAX_CONCURRENT_COPIES) as pool:
        copied = sum(pool.map(copy_object, objects))
    # A store keeps its local copy of a folder for as long as it lives, so each folder gets stores of its own.
    return (
        len(stale) + copied + sum(_copy_folder(key, source.open_store(), destination.open_store()) for key in folders)
    )


def _objects(store: Store) -> set[str]:
    return {_LAYOUT, *(key for tree in _TREES for key in store.keys(tree) if not _NOT_PLAIN_OBJECTS.match(key))}


def _folders(store: Store) -> set[str]:
    stacks = stack_keys(store)
    tasks = child_keys(store, [f"{stack}/{kind}" for stack in stacks for kind in ("logs", "outputs")])
    return set(filter(store.has_folder, child_keys(store, [*tasks, *(f"{stack}/uploads" for stack in stacks)])))


def _copy_folder(key: str, source_store: Store, destination_store: Store) -> bool:
    original, copy = source_store.folder(key), destination_store.folder(key)
    if original is None or (copy and _hashes(copy) == _hashes(original)):
        return False
    destination_store.delete(key)
    with destination_store.new_folder(key) as new:
        shutil.copytree(original, new, dirs_exist_ok=True)
    return True


def _hashes(folder: Path) -> dict[Path, str]:
    return {path.relative_to(folder): hash_file(str(path)) for path in folder.rglob("*") if path.is_file()}
