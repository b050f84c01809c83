"""Runs on two nodes that mount one bucket at the given path. Nothing sleeps between a write and the other's read."""

import errno
import itertools
import os
import shutil
import subprocess
import sys
import time
import zipfile
from pathlib import Path

RANK, MARKS = int(os.environ["SKYPILOT_NODE_RANK"]), Path(os.environ["MARKS"])
barriers = itertools.count()
os.chdir(sys.argv[1])


def barrier():
    number = next(barriers)
    (MARKS / f"{number}-{RANK}").touch()
    while not (MARKS / f"{number}-{1 - RANK}").exists():
        time.sleep(0.001)


def on(rank, action):
    barrier()
    if rank == RANK:
        action()
    barrier()


def shard(step, rank):
    return f"{step}{rank}".encode() * 1_000_000


def checkpoint(step):
    unfinished, done = Path("step.tmp"), Path(f"step-{step}")
    assert not unfinished.exists() and not done.exists()
    on(0, unfinished.mkdir)
    assert os.listdir(unfinished) == [] and not (unfinished / f"{1 - RANK}.zip").exists()
    barrier()
    with zipfile.ZipFile(unfinished / f"{RANK}.zip", "w") as archive:  # it seeks back to finish each header
        archive.writestr("weights", shard(step, RANK))
    subprocess.run(["bash", "-c", f"/bin/echo {step} >step.tmp/{RANK}.txt"], check=True)  # closed by the exit
    on(0, lambda: unfinished.rename(done))
    assert sorted(os.listdir(done)) == ["0.txt", "0.zip", "1.txt", "1.zip"]
    for rank in (0, 1):
        with zipfile.ZipFile(done / f"{rank}.zip") as archive:
            assert archive.read("weights") == shard(step, rank)


def rewrite_with_the_same_size_and_date(turn):
    Path("latest.tmp").write_text(str(turn))
    os.utime("latest.tmp", (1e9, 1e9))
    os.replace("latest.tmp", "latest")


def append():
    with open("log", "a") as log:
        log.write(str(RANK))


for step in (1, 2):
    checkpoint(step)

for turn in range(3):
    on(turn % 2, lambda turn=turn: rewrite_with_the_same_size_and_date(turn))
    assert (Path("latest").read_text(), os.path.getmtime("latest")) == (str(turn), 1e9)
    on(turn % 2, append)
    assert (Path("log").read_text(), os.path.getsize("log")) == ("010"[: turn + 1], turn + 1)

# fsync publishes a file that stays open.
with open(f"synced-{RANK}", "w") as file:
    file.write("so far")
    file.flush()
    os.fsync(file.fileno())
    barrier()
    assert Path(f"synced-{1 - RANK}").read_text() == "so far"
    barrier()
os.unlink(f"synced-{RANK}")

# A reader never gets a mixture of two contents.
on(0, lambda: Path("big").write_bytes(b"a" * 9_000_000))
with open("big", "rb", buffering=0) as file:
    assert file.read(1) == b"a"
    on(0, lambda: Path("big.tmp").write_bytes(b"b" * 9_000_000) and os.replace("big.tmp", "big"))
    try:
        assert os.pread(file.fileno(), 1, 8_000_000) == b"a"
    except OSError as error:
        assert (RANK, error.errno) == (1, errno.ESTALE)
on(1, Path("big").unlink)

# A small file is read whole, even if it is replaced and the kernel has dropped its pages.
with open("latest", "rb", buffering=0) as file:
    assert file.read() == b"2"
    on(0, lambda: rewrite_with_the_same_size_and_date(3))
    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    assert os.pread(file.fileno(), 10, 0) == b"2"

# A folder outlasts its last file, until it is removed.
on(1, lambda: [path.unlink() for path in Path("step-1").iterdir()])
assert os.listdir("step-1") == []
on(0, lambda: shutil.rmtree("step-1"))
assert sorted(os.listdir()) == ["latest", "log", "step-2"] and not os.access("step-1", os.F_OK)
