"""Carries TCP connections from this machine's loopback to a node's ports."""

import socket
import socketserver
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from skyiac.agent.protocol import operations as ops
from skyiac.agent.protocol.wire import relay
from skyiac.errors import SkyiacError
from skyiac.events import Emit, Progress, Warned
from skyiac.executor.connection import Connection
from skyiac.targets.api.nodes import Node
from skyiac.targets.api.placement import port_numbers
from skyiac.targets.api.target import Target

MOST_AUTOMATIC_PORTS = 20
_POLL_SECONDS = 0.1


class TaskForwards:
    """Forwards a task's `ports` from its head to this machine's loopback, until it is closed."""

    def __init__(self, task: str, ports: Sequence[str], target: Target, head: Node, emit: Emit) -> None:
        self._task, self._target, self._head, self._emit = task, target, head, emit
        self._closed, self._forwarders = threading.Event(), ExitStack()
        self._watcher: threading.Thread | None = None
        numbers = port_numbers(ports)
        if numbers[MOST_AUTOMATIC_PORTS:]:
            message = f"only its first {MOST_AUTOMATIC_PORTS} ports are forwarded; `skyiac port-forward` takes others"
            emit(Progress(message, task))
        waiting = numbers[:MOST_AUTOMATIC_PORTS]
        if target.controls_ports or not _is_this_machine(head.address):
            for port in waiting:
                self._open(port)
        else:
            self._watcher = threading.Thread(target=self._open_once_listening, args=(waiting,), daemon=True)
            self._watcher.start()

    def _open_once_listening(self, waiting: list[int]) -> None:
        """Waits for a job on this machine to bind its port, which it could not do once this process had."""
        while waiting and self._head.address != "127.0.0.1" and not self._closed.wait(_POLL_SECONDS):
            for port in sorted(_listening_at(self._head.address).intersection(waiting)):
                waiting.remove(port)
                self._open(port)

    def _open(self, port: int) -> None:
        for wanted in (port, 0):
            try:
                local = self._forwarders.enter_context(forwarding(wanted, port, self._target, self._head, self._emit))
            except OSError:
                continue
            why = "" if wanted else f", since {port} is not free here"
            self._emit(Progress(f"port {port} is at 127.0.0.1:{local} while this command runs{why}", self._task))
            return
        self._emit(Warned(f"Port {port} of {self._task} is not forwarded, as no port is free on this machine."))

    def close(self) -> None:
        self._closed.set()
        if self._watcher:
            self._watcher.join()
        self._forwarders.close()


def _is_this_machine(address: str) -> bool:
    with suppress(OSError), socket.socket() as probe:
        probe.bind((address, 0))
        return True
    return False


def _listening_at(address: str) -> set[int]:
    """The ports that are bound at just this address. A port that is bound at every address needs no forwarding."""
    with suppress(OSError):
        wanted = f"{int.from_bytes(socket.inet_aton(address), sys.byteorder):08X}"
        rows = (line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:])
        sockets = (row[1].split(":") for row in rows if row[3] == "0A")  # the kernel's code for LISTEN
        return {int(port, 16) for host, port in sockets if host == wanted}
    return set()


@contextmanager
def forwarding(local: int, remote: int, target: Target, node: Node, emit: Emit) -> Iterator[int]:
    with _Forwarder(local, remote, target, node, emit) as server:
        threading.Thread(target=server.serve_forever, args=(_POLL_SECONDS,), daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


class _Forwarder(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def __init__(self, local: int, remote: int, target: Target, node: Node, emit: Emit) -> None:
        super().__init__(("127.0.0.1", local), socketserver.BaseRequestHandler)
        self._remote, self._target, self._node, self._emit = remote, target, node, emit

    def finish_request(self, request: object, client_address: object) -> None:
        assert isinstance(request, socket.socket)
        try:
            with Connection(self._target, self._node) as connection, connection.talking() as channel:
                channel.request(ops.FORWARD({"port": self._remote, "listener": self.server_address[1]}))
                relay(request, channel)
        except SkyiacError as error:
            self._emit(Warned(str(error)))
