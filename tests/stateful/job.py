"""The program that every job of a scenario runs on its node: `job.py MARKS [RESULTS_FOLDER]`.

It writes output, waits until the test opens the gate, and writes again. Both times it adds what it saw and wrote to a
journal outside the node, so that the test learns what happened without asking skyiac.
"""

import fcntl
import json
import os
import signal
import sys
import time
from pathlib import Path

MARKS, RESULTS = Path(sys.argv[1]), sys.argv[2:]


def read(path):
    try:
        return Path(path).read_text()
    except FileNotFoundError:
        return None


def files_in_workdir():
    paths = (path for path in Path().rglob("*") if path.parts[0] not in (".git", "out", "results"))
    return {str(path): read(path) for path in paths if path.is_file()}


def is_helper_alive():
    """The process that `setup` leaves in the background holds this lock."""
    with open(Path.home() / "helper.lock", "a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def write(name):
    path, before, content = Path(name), read(name), f"output-{os.urandom(8).hex()}"
    path.parent.mkdir(exist_ok=True)
    path.write_text(content)
    return {"path": name, "before": before, "content": content}


def work(event, trainer):
    """The test takes the journal's lock too, and SIGTERM has to wait, so the journal always agrees with the disk."""
    unique = os.urandom(4).hex()
    paths = ["ckpt.pt", f"out/{unique}", *(f"{folder}/{name}" for folder in RESULTS for name in ("metrics", unique))]
    if "annotate" in trainer:
        paths.append("notes.txt")
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    with open(MARKS / "journal", "a") as journal:
        fcntl.flock(journal, fcntl.LOCK_EX)
        entry = {
            "event": event,
            "id": int(os.environ["SKYPILOT_INTERNAL_JOB_ID"]),
            "task_id": os.environ["SKYPILOT_TASK_ID"],
            "pid": os.getpid(),
            "rate": os.environ.get("RATE"),
            "secret": os.environ.get("TOKEN"),
            "tool": read(Path.home() / "tool"),
            "has_helper": is_helper_alive(),
            "saw": files_in_workdir(),
            "wrote": [write(path) for path in paths],
        }
        print(json.dumps(entry), file=journal)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def main():
    trainer = read("trainer.txt")
    print("The token is", os.environ.get("TOKEN"), flush=True)
    work("began", trainer)
    while not (MARKS / "gate").exists():
        time.sleep(0.05)
    work("ended", trainer)
    sys.exit(3 if "fail" in trainer else 0)


if __name__ == "__main__":
    main()
