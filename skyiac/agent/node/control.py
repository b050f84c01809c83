"""How a session reaches the daemon, which it starts if there is none."""

from __future__ import annotations

import fcntl
import os
import signal
import socket
import subprocess
import time
from contextlib import closing

from ..protocol.wire import AgentError, Channel, Message
from . import processes
from .paths import CONTROL_SOCKET, NodeState, lock, remove

_START_SECONDS = 60
_ANSWER_SECONDS = 20


def call(state: NodeState, operation: str, **arguments: object) -> Message:
    if operation == "hello":
        return _greet(state)
    with _connect(state) as connection, closing(Channel.over(connection)) as channel:
        return channel.call(operation, **arguments)


def _greet(state: NodeState) -> Message:
    """Every session starts with this. A daemon that hangs is replaced, which no running job notices."""
    for _ in range(3):
        with _connect(state) as connection, closing(Channel.over(connection)) as channel:
            connection.settimeout(_ANSWER_SECONDS)
            try:
                return channel.call("hello")
            except ConnectionError as error:
                if isinstance(error.__cause__, socket.timeout):
                    processes.send(_daemon_pids(state), signal.SIGKILL)
    raise _silent(state)


def replace_daemon(state: NodeState) -> None:
    """No running script notices. The secrets of those that have yet to start are lost."""
    processes.send(_daemon_pids(state), signal.SIGKILL)
    os.close(lock(state.daemon_lock, fcntl.LOCK_SH))
    _greet(state)


def _daemon_pids(state: NodeState) -> set[int]:
    with open(state.daemon_lock) as file:
        return set(map(int, file.read().split())) & processes.find(processes.NODE_VARIABLE, state.folder)


def _silent(state: NodeState) -> AgentError:
    return AgentError(f"The agent does not answer. See {state.daemon_log} on the node.")


def _connect(state: NodeState) -> socket.socket:
    deadline = time.monotonic() + _START_SECONDS
    while True:
        if state.halted_by() or not os.path.isdir(state.folder):
            raise ConnectionError("the node has stopped")
        connection = socket.socket(socket.AF_UNIX)
        if connection.connect_ex(CONTROL_SOCKET) == 0:
            return connection
        connection.close()
        if time.monotonic() > deadline:
            raise _silent(state)
        try:
            _start(state)
        except BlockingIOError:  # another session is starting it
            time.sleep(0.1)


def _start(state: NodeState) -> None:
    """The daemon inherits a socket that is already listening, so nobody has to wait for it to come up."""
    singleton_lock = lock(state.daemon_lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    remove(CONTROL_SOCKET)
    with socket.socket(socket.AF_UNIX) as listener, open(state.daemon_log, "ab") as log:
        listener.bind(CONTROL_SOCKET)
        listener.listen(128)
        daemon = subprocess.Popen(
            [*state.command("daemon"), str(listener.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[singleton_lock, listener.fileno()],
            start_new_session=True,
        )
    os.pwrite(singleton_lock, b"%10d" % daemon.pid, 0)
    os.close(singleton_lock)
