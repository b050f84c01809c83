"""Ten times the usual size, beside the usual size. Whatever is linear or better grows by no more than the size did."""

import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import skyiac
from benchmarks.measure import SKYIAC, Usage, run, scratch_home, side_by_side, stock_up
from skyiac.planner.lookup import open_stack
from skyiac.views.text import table

Works = dict[str, Usage]
LOCAL = {"resources": {"infra": "local"}, "run": "echo hello"}


def usually(*arguments: str) -> Usage:
    return side_by_side([lambda _: run(SKYIAC, *arguments)], 3)[0]


def write(name: str, document: object) -> str:
    Path(f"{name}.yaml").write_text(json.dumps(document))
    return f"{name}.yaml"


def life_of(name: str, document: object) -> Works:
    file = write(name, document)
    return {
        "first up": run(SKYIAC, "up", file, "--yes"),
        "up with nothing to do": usually("up", file, "--yes"),
        "destroy": run(SKYIAC, "destroy", name, "--yes"),
    }


def tasks(count: int) -> Works:
    return life_of(f"tasks{count}", {"tasks": {f"t{number}": LOCAL for number in range(count)}})


def nodes(count: int) -> Works:
    return life_of(f"nodes{count}", LOCAL | {"num_nodes": count})


def queued_jobs(count: int) -> Works:
    """They all wait for a setup that never ends."""
    run(SKYIAC, "up", write(name := f"queue{count}", LOCAL | {"setup": "sleep 1d"}), "--yes", "--detach")
    started = time.perf_counter()
    for _ in range(count):
        skyiac.exec_job(name, "true", detach=True)
    return {
        "queueing them all, from Python": Usage(time.perf_counter() - started, 0, 0),
        "queue": usually("queue", name),
        "one more exec": usually("exec", name, "--detach", "--", "true"),
        "destroy": run(SKYIAC, "destroy", name, "--yes"),
    }


def ledger_entries(count: int) -> Works:
    """Copies of the two entries of a real `exec`, which would take too long to run so often.

    One more real `exec` then writes the ledger's snapshot, as the commands that made such a ledger would have.
    """
    run(SKYIAC, "up", file := write(name := f"ledger{count}", LOCAL), "--yes")
    run(SKYIAC, "exec", name, "--", "true")
    stack, _ = open_stack(name)
    stored = [json.loads(raw) for _, raw in sorted(stack.store.read_all(stack.key("ledger")).items())]
    pair, ledger = [entry for entry in stored if entry.get("job") == 2], stack.store.root / stack.key("ledger")
    for number in range((count - len(stored)) // 2 * 2):
        entry = pair[number % 2] | {"job": 3 + number // 2}
        (ledger / f"{len(stored) + number + 1:08}.json").write_text(json.dumps(entry))
    run(SKYIAC, "exec", name, "--", "true")
    return {
        "status": usually("status", name),
        "status as JSON": usually("status", name, "--format", "json"),
        "up with nothing to do": usually("up", file, "--yes"),
        "exec": usually("exec", name, "--", "true"),
        "logs": usually("logs", name),
        "queue, which lists every job": usually("queue", name),
    }


def bare_resources(count: int) -> Works:
    """What the engine's checkpoints cost, for resources about as large as skyiac's."""
    skipping = {"PULUMI_EXPERIMENTAL": "true", "PULUMI_SKIP_CHECKPOINTS": "true"}
    return {"up of Pulumi alone": stock_up(count, 1000), "without checkpoints": stock_up(count, 1000, **skipping)}


def rows(what: str, measure: Callable[[int], Works], usual: int, large: int) -> Iterator[tuple[str, ...]]:
    before, after = measure(usual), measure(large)
    for work in before:
        one, ten = before[work], after[work]
        seconds = f"{one.wall:.3g} s, {ten.wall:.3g} s", f"{ten.wall / one.wall:.1f}"
        memory = ("", "")
        if one.megabytes:
            memory = f"{one.megabytes:.0f} MB, {ten.megabytes:.0f} MB", f"{ten.megabytes / one.megabytes:.1f}"
        yield f"{usual:,} and {large:,} {what}", work, *seconds, *memory


def main() -> None:
    with scratch_home():
        life_of("warm", LOCAL)  # fetches the engine and fills the bytecode cache
        found = [
            *rows("tasks", tasks, 10, 100),
            *rows("nodes", nodes, 6, 64),
            *rows("queued jobs", queued_jobs, 100, 1000),
            *rows("ledger entries", ledger_entries, 1000, 100_000),
            *rows("bare resources", bare_resources, 100, 1000),
        ]
    print(table(("SIZES", "WORK", "TIME", "RATIO", "LARGEST PROCESS", "RATIO"), found))


if __name__ == "__main__":
    main()
