"""`choose` prints and saves the tests that CI runs, and `run` runs one suite. The Makefile calls both."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.ci.history import changed_paths, current_turn
from tests.ci.selection import BUDGET_SECONDS, TURNS, Candidate, OverBudgetError, select
from tests.ci.suites import DURATIONS, SUITES, read_durations

ROOT = Path(__file__).resolve().parents[2]
PYTEST = [sys.executable, "-m", "pytest", "-p", "tests.ci.plugin"]


def collect(*paths):
    with tempfile.NamedTemporaryFile("r") as listing:
        argv = [*PYTEST, "--collect-only", "-qq", f"--list-suites={listing.name}", *paths]
        done = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(f"The tests cannot be collected:\n{done.stdout}{done.stderr}")
        rows = json.load(listing)
    durations = read_durations()
    return [
        Candidate(suite, test, durations.get(suite, {}).get(test, SUITES[suite].usual_seconds), always)
        for suite, test, always in rows
    ]


def choose(output):
    tests, turn = collect(), current_turn(ROOT)
    paths, comparison = changed_paths(ROOT)
    try:
        selection = select(tests, paths, turn, float(os.environ.get("CI_BUDGET") or BUDGET_SECONDS))
    except OverBudgetError as error:
        sys.exit(str(error))
    for test in tests:
        print(f"{test.suite:12} {selection.reasons.get(test, 'left out'):17} {test.seconds:5.1f} s  {test.id}")
    print(f"\nThis is turn {turn}, number {turn % TURNS + 1} of a cycle of {TURNS}. {comparison}")
    for name in SUITES:
        print(_summary(name, [test for test in tests if test.suite == name], selection))
    print(
        f"{len(selection.reasons)} of {len(tests)} tests are chosen, "
        f"for an estimated {selection.seconds:.0f} s of the budget of {selection.budget:.0f} s."
    )
    chosen = {name: [test.id for test in selection.reasons if test.suite == name] for name in SUITES}
    output.write_text(json.dumps({name: ids for name, ids in chosen.items() if ids}, indent=1))


def _summary(name, tests, selection):
    reasons = Counter(reason for test, reason in selection.reasons.items() if test.suite == name)
    line = f"{name}: {reasons.total()} of {len(tests)} chosen"
    if reasons:
        line += " (" + "; ".join(f"{reason}: {count}" for reason, count in reasons.items()) + ")"
    line += (
        f". It covers a change to {selection.changed[name]}." if name in selection.changed else ". It covers no change."
    )
    if left_out := [test for test in tests if test not in selection.reasons]:
        line += f" The other {len(left_out)} are not due, or their {selection.cost_of(left_out):.0f} s do not fit."
    return line


def run(name, selection, record):
    suite = SUITES[name]
    argv = [*PYTEST, f"--suite={name}", f"--numprocesses={suite.workers}", "--dist=worksteal"]
    argv.append(f"--timeout={suite.timeout}")
    if selection:
        argv.append(f"--selection={selection.resolve()}")
    if record:
        argv.append(f"--record-durations={DURATIONS}")
    os.execv(sys.executable, [*argv, *suite.tests])


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.ci", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("choose").add_argument("selection", type=Path, help="the file to write")
    commands.add_parser("suites").add_argument("selection", type=Path, help="the file whose suites are printed")
    running = commands.add_parser("run")
    running.add_argument("suite", choices=SUITES)
    running.add_argument("--selection", type=Path, help="run only the tests that `choose` wrote to this file")
    running.add_argument("--record", action="store_true", help="record the durations of the tests that pass")
    arguments = parser.parse_args()
    if arguments.command == "choose":
        choose(arguments.selection)
    elif arguments.command == "suites":
        print(*json.loads(arguments.selection.read_text()))
    else:
        run(arguments.suite, arguments.selection, arguments.record)


if __name__ == "__main__":
    main()
