"""Carries TCP connections from this machine's loopback to a node's ports."""

import socket
import socketserver
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from skyiac.agent.relay import relay
from skyiac.errors import SkyiacError
from skyiac.events import Emit, Warned, ignore
from skyiac.executor.connection import Connection
from skyiac.infra.nodes import Node
from skyiac.infra.target import Target
from skyiac.workflows.access import usable_node
from skyiac.workflows.lookup import Reference


@contextmanager
def port_forward(
    task: Reference, ports: Sequence[tuple[int, int]], *, rank: int = 0, emit: Emit = ignore
) -> Iterator[list[int]]:
    """Forwards each (local, remote) pair from this machine's loopback, and yields the local ports. 0 picks one."""
    target, node = usable_node(task, rank)
    with ExitStack() as closing:
        listening = []
        for local, remote in ports:
            try:
                server = closing.enter_context(_Forwarder(local, remote, target, node, emit))
            except OSError as error:
                message = f"Cannot listen on port {local} here: {error.strerror}. Pick another, as in 0:{remote}."
                raise SkyiacError(message) from error
            threading.Thread(target=server.serve_forever, daemon=True).start()
            closing.callback(server.shutdown)
            listening.append(server.server_address[1])
        yield listening


class _Forwarder(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def __init__(self, local: int, remote: int, target: Target, node: Node, emit: Emit) -> None:
        super().__init__(("127.0.0.1", local), socketserver.BaseRequestHandler)
        self._remote, self._target, self._node, self._emit = remote, target, node, emit

    def finish_request(self, request: object, client_address: object) -> None:
        assert isinstance(request, socket.socket)
        try:
            with Connection(self._target, self._node) as connection, connection.talking() as channel:
                channel.call("forward", port=self._remote, listener=self.server_address[1])
                relay(request, channel)
        except SkyiacError as error:
            self._emit(Warned(str(error)))
