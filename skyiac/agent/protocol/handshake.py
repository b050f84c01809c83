"""Head and worker each prove that they hold the cluster's key, without sending it."""

from __future__ import annotations

import hmac
import os
import socket

from .wire import PROTOCOL, AgentError, Channel, Message

_SECONDS = 10
_LARGEST_FRAME = 1024
SILENCE_SECONDS = 90
"""Both sides speak at least every 30 s, so this much silence is a dead link."""


def _proof(key: str, *parts: object) -> str:
    return hmac.new(key.encode(), repr(parts).encode(), "sha256").hexdigest()


def _receive(channel: Channel) -> Message:
    try:
        return channel.receive(_LARGEST_FRAME)[0]
    except AgentError as error:
        raise ConnectionError("the peer refused") from error


def _check(message: Message, expected: str) -> None:
    if not hmac.compare_digest(str(message.get("proof")).encode("ascii", "replace"), expected.encode()):
        raise ConnectionError("the peer does not hold the cluster's key")


def _prepare(connection: socket.socket) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.settimeout(_SECONDS)


def admit(connection: socket.socket, channel: Channel, key: str) -> str:
    """On the head. Returns the id of the node that has joined."""
    _prepare(connection)
    challenge = os.urandom(16).hex()
    channel.send({"challenge": challenge})
    answer = _receive(channel)
    _check(answer, _proof(key, "worker", PROTOCOL, challenge, answer.get("node")))
    channel.send({"proof": _proof(key, "head", PROTOCOL, answer.get("challenge"))})
    connection.settimeout(SILENCE_SECONDS)
    return str(answer["node"])


def join(connection: socket.socket, channel: Channel, key: str, node_id: str) -> None:
    _prepare(connection)
    theirs, ours = _receive(channel).get("challenge"), os.urandom(16).hex()
    channel.send({"node": node_id, "challenge": ours, "proof": _proof(key, "worker", PROTOCOL, theirs, node_id)})
    _check(_receive(channel), _proof(key, "head", PROTOCOL, ours))
    connection.settimeout(SILENCE_SECONDS)
