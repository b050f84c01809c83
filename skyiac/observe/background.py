"""Runs blocking calls in daemon threads, which a command can abandon. An executor's threads would delay its exit."""

import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from typing import TypeVar

K = TypeVar("K")
T = TypeVar("T")

_CALLS_AT_ONCE = 32


def in_background(call: Callable[[], T]) -> Future[T]:
    future = Future[T]()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:  # `Future.result` raises it again
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def results_by(deadline: float | None, calls: Mapping[K, Callable[[], T]]) -> dict[K, T]:
    """Makes the calls in parallel, and leaves out those that have not returned when `time.monotonic` passes `deadline`.

    With no deadline, the calls are made one after another in this thread. A call's exception is raised here.
    """
    if deadline is None:
        return {key: call() for key, call in calls.items()}
    waiting, results = list(calls)[::-1], dict[K, T]()

    def work() -> None:
        while time.monotonic() < deadline:
            try:
                key = waiting.pop()
            except IndexError:
                return
            results[key] = calls[key]()

    workers = [in_background(work) for _ in range(min(len(calls), _CALLS_AT_ONCE))]
    for worker in wait(workers, max(0, deadline - time.monotonic())).done:
        worker.result()
    return {key: results[key] for key in calls if key in results}
