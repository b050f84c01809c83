"""The pytest plugin that lists the suites' tests, runs one suite or its chosen part, and records durations."""

import json
from collections import Counter
from pathlib import Path

import pytest

from tests.ci.suites import read_durations, suites_of


def pytest_addoption(parser):
    parser.addoption("--list-suites", type=Path, help="write the tests of every suite to this file")
    parser.addoption("--suite", help="run only the tests of this suite")
    parser.addoption("--selection", type=Path, help="run only the suite's tests that this file lists")
    parser.addoption("--record-durations", type=Path, help="update this file with the tests that pass")


def pytest_configure(config):
    is_worker = hasattr(config, "workerinput")
    if config.option.record_durations and not is_worker:
        config.pluginmanager.register(Recorder(config))


def pytest_collection_modifyitems(config, items):
    if config.option.list_suites:
        rows = [(suite, item.nodeid, _is_always(item)) for item in items for suite in _suites(item)]
        config.option.list_suites.write_text(json.dumps(rows))
    if not config.option.suite:
        return
    wanted = {item.nodeid for item in items if config.option.suite in _suites(item)}
    if config.option.selection:
        chosen = set(json.loads(config.option.selection.read_text())[config.option.suite])
        if missing := chosen - wanted:
            raise pytest.UsageError(f"These tests were chosen but not collected: {sorted(missing)}")
        wanted = chosen
    config.hook.pytest_deselected(items=[item for item in items if item.nodeid not in wanted])
    items[:] = [item for item in items if item.nodeid in wanted]


def _suites(item):
    return suites_of(item.nodeid.partition("::")[0], is_slow=item.get_closest_marker("slow") is not None)


def _is_always(item):
    return any(
        marker.kwargs.get("only", item.originalname) == item.originalname for marker in item.iter_markers("always")
    )


class Recorder:
    """Records each test's share of the run's time, which is its duration divided by the number of workers."""

    def __init__(self, config):
        self._options = config.option
        self._seconds, self._unfinished = Counter(), set()

    def pytest_runtest_logreport(self, report):
        self._seconds[report.nodeid] += report.duration
        if not report.passed:
            self._unfinished.add(report.nodeid)

    def pytest_sessionfinish(self):
        path, workers = self._options.record_durations, self._options.numprocesses or 1
        durations = read_durations(path)
        durations.setdefault(self._options.suite, {}).update(
            (test, round(seconds / workers, 1))
            for test, seconds in self._seconds.items()
            if test not in self._unfinished
        )
        path.write_text(json.dumps(durations, indent=1, sort_keys=True) + "\n")
