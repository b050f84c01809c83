"""Finishes the renames that `rclone mount` leaves half done.

rclone renames a folder by listing it and moving what it finds. An upload that ends between the two stays under the old
name, while the cache takes it as moved, and the next rename of that folder can carry it to a wrong name. Such a file is
still complete in the cache. So every file that rclone's log reports as renamed is compared with the bucket.
"""

from __future__ import annotations

import fcntl
import json
import os
import time
from contextlib import suppress

from ..node.paths import lock, read_json, write_json
from ..protocol.wire import AgentError, Message
from .mount_control import ask

LOG = "rclone.log"
_RENAMED = "vfs cache: renamed in cache to "
_LARGEST_LOG, _IDLE_SECONDS = 8 << 20, 30
_FILES = {"filesOnly": True}
_BUSY = ["a file that was renamed"]


def repair(folder: str, seconds: float) -> list[str]:
    """Repairs renames, and returns the files that may not have their new names yet.

    `seconds` is each call's timeout.
    """
    log, progress = os.path.join(folder, LOG), os.path.join(folder, "mended.json")
    try:
        descriptor = lock(os.path.join(folder, "mending.lock"), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return _BUSY
    try:
        before = read_json(progress, {"offset": 0, "renamed": {}})
        renamed = dict(before["renamed"])
        offset, failed = _read_on(log, before["offset"], renamed), []
        for new, olds in list(renamed.items()):
            try:
                if _put_in_place(folder, new, olds, seconds):
                    del renamed[new]
            except AgentError:
                failed.append(new)
        is_spent = offset >= _LARGEST_LOG and time.time() - os.path.getmtime(log) > _IDLE_SECONDS
        if (after := {"offset": 0 if is_spent else offset, "renamed": renamed}) != before:
            write_json(progress, after)
        if is_spent:
            os.truncate(log, 0)
        return failed
    finally:
        os.close(descriptor)


def _read_on(log: str, offset: int, renamed: dict[str, list[str]]) -> int:
    """Reads the log from `offset`, adds each file's earlier names under its latest, and returns the new offset."""
    with suppress(FileNotFoundError), open(log, "rb") as file:
        file.seek(offset)
        for line in (line for line in file if line.endswith(b"\n")):
            offset += len(line)
            with suppress(ValueError, LookupError):
                entry = json.loads(line)
                old, printed = entry["object"], entry["msg"]
                if printed.startswith(_RENAMED):
                    renamed[json.loads(printed[len(_RENAMED) :])] = [*renamed.pop(old, ()), old]
    return offset


def _put_in_place(folder: str, new: str, olds: list[str], seconds: float) -> bool:
    """Makes the bucket have a file under its new name only. Returns False while the file's own upload is pending."""
    stats = ask(folder, "vfs/stats")
    bucket, cache, records = stats["fs"], stats["diskCache"]["path"], stats["diskCache"]["pathMeta"]

    def found(name: str) -> Message | None:
        item: Message | None = ask(folder, "operations/stat", seconds, fs=bucket, remote=name, opt=_FILES)["item"]
        return item and {key: item[key] for key in ("Size", "ModTime")}

    try:
        record = read_json(os.path.join(records, new))
    except ValueError:  # the record is being written, so the file is too
        return False
    if record and record["Dirty"]:
        return False
    if record is None or (record["Size"] and record["Rs"] != [{"Pos": 0, "Size": record["Size"]}]):
        return True  # the file has gone, or was not written on this node
    # Nothing is sent if the bucket has the same file, or one that another node has written since.
    places = {"srcFs": cache, "srcRemote": new, "dstFs": bucket, "dstRemote": new}
    ask(folder, "operations/copyfile", seconds, **places, _config={"UpdateOlder": True})
    for old in olds:
        if (left_behind := found(old)) and left_behind == found(new) and not os.path.exists(os.path.join(records, old)):
            ask(folder, "operations/deletefile", seconds, fs=bucket, remote=old)
    with suppress(AgentError):
        ask(folder, "vfs/refresh", seconds, dir=os.path.dirname(new))
    return True
