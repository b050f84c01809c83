"""One conversation with one node's agent."""

import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Self, TypeVar

from skyiac.agent.protocol.wire import HEARTBEAT_SECONDS, PROTOCOL, Channel, Message
from skyiac.errors import SkyiacError
from skyiac.executor.bundle import bundle, session_command
from skyiac.targets.api.nodes import Node
from skyiac.targets.api.target import Target
from skyiac.transport import SilenceError, exchange, within

_NODES_AT_ONCE = 16
_GREETING_SECONDS = 300
"""A pod may first have to install Python, and a session to replace a daemon that hangs."""
_SILENCE_SECONDS = 300
"""For this long a node that has not greeted is not tried again. `destroy` alone would try ten times."""

_silences: dict[str, tuple[float, str]] = {}

T = TypeVar("T")
R = TypeVar("R")


class Connection:
    """After an error it is of no further use."""

    def __init__(self, target: Target, node: Node) -> None:
        self.node = node
        silent_until, error_text = _silences.get(node.id, (-math.inf, ""))
        if time.monotonic() < silent_until:
            raise SilenceError(error_text)
        self._stream = target.connect(node).open(session_command(node.site))
        self._channel = Channel(self._stream.reader, self._stream.writer)
        try:
            with within(_GREETING_SECONDS, self._stream, node.name):
                self._greet()
        except SilenceError as error:
            _silences[node.id] = time.monotonic() + _SILENCE_SECONDS, str(error)
            raise
        except BaseException:
            self.close()
            raise

    def _greet(self) -> None:
        with self.talking():
            if self._stream.reader.read(1) == b"n":
                self._stream.writer.write(b"%d\n%s" % (len(bundle()), bundle()))
        greeting = self.call("hello")
        self.revision: int = greeting.get("revision", 1)
        if (protocol := greeting["protocol"]) != PROTOCOL:
            advice = "Upgrade skyiac" if protocol > PROTOCOL else "Use the release that started it, until `destroy`"
            raise SkyiacError(f"The agent on {self.node.name} speaks version {protocol}, not {PROTOCOL}. {advice}.")

    def call(self, operation: str, **arguments: Any) -> Message:
        with self.talking() as channel:
            return channel.call(operation, **arguments)

    @contextmanager
    def talking(self) -> Iterator[Channel]:
        """For an exchange of several frames. Turns the agent's errors into skyiac's."""
        with exchange(self._stream, self._channel, self.node.name):
            yield self._channel

    @contextmanager
    def expecting_heartbeats(self) -> Iterator[Callable[[], tuple[Message, bytes]]]:
        """Yields a `receive` that gives up on a node that has died without a word, as one behind a proxy can."""
        done, waiting_since = threading.Event(), [math.inf]

        def watch() -> None:
            while not done.wait(HEARTBEAT_SECONDS / 3):
                if time.monotonic() - waiting_since[0] > 3 * HEARTBEAT_SECONDS:
                    self.close()

        def receive() -> tuple[Message, bytes]:
            waiting_since[0] = time.monotonic()
            with self.talking() as channel:
                frame = channel.receive()
            waiting_since[0] = math.inf
            return frame

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield receive
        finally:
            done.set()

    def close(self) -> None:
        self._stream.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@contextmanager
def connected(target: Target, nodes: Sequence[Node]) -> Iterator[list[Connection]]:
    opened: list[Connection] = []

    def connect(node: Node) -> None:
        opened.append(Connection(target, node))

    try:
        on_each(connect, nodes)
        yield sorted(opened, key=lambda connection: connection.node.rank)
    finally:
        for connection in opened:
            connection.close()


def on_each(action: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """In parallel. The first failure is raised once all have ended."""
    if len(items) == 1:
        return [action(items[0])]
    pool = ThreadPoolExecutor(_NODES_AT_ONCE)
    try:
        futures = [pool.submit(action, item) for item in items]
        for future in futures:
            future.exception()
        return [future.result() for future in futures]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # on Ctrl-C, closing the connections ends the rest
