"""Opens the link between a head and a worker: both prove that they have the cluster's key, and then start TLS.

A daemon that has the cluster's certificate says so by a prefix on its random challenge. If both challenges have it, the
link uses TLS. Otherwise one side is of an earlier release, or has yet to get the certificate, and the link is plain.

Nobody on the network can force a plain link by removing a prefix. Each side accepts only a proof of the very challenge
that it sent, and a daemon that has the certificate never answers a prefixed challenge with a plain link's proof.
"""

from __future__ import annotations

import hmac
import os
import socket
import sys
from typing import TYPE_CHECKING

from .wire import AgentError, Channel, Message

if TYPE_CHECKING:
    from .messages import Certificate
    from .tls import Endpoint

SILENCE_SECONDS = 90
"""Both sides send something at least every 30 s, so this much silence means a dead link."""

_HANDSHAKE_SECONDS = 10
_LARGEST_FRAME = 1024
_OFFERS_TLS = "tls-"
_PLAIN, _ENCRYPTED = 1, "tls"
"""Each proof covers the kind of link. Earlier releases put the number 1 there."""


def admit(connection: socket.socket, key: str, tls: Endpoint | None) -> tuple[str, Channel]:
    """The head's side. Returns the id of the worker and the channel to it, or raises ConnectionError."""
    channel, ours = _prepare(connection), _challenge(tls)
    channel.send({"challenge": ours})
    answer = _receive(channel)
    theirs, node_id = answer.get("challenge"), answer.get("node")
    kind = _kind_of_link(tls, theirs)
    _check(answer, _proof(key, "worker", kind, ours, node_id))
    channel.send({"proof": _proof(key, "head", kind, theirs)})
    if tls and kind == _ENCRYPTED:
        channel = tls.wrap(connection)
        # Without this, someone between the nodes could swap the encrypted halves of two workers' connections.
        if _receive(channel).get("node") != node_id:
            raise ConnectionError("the peer named two different nodes")
    connection.settimeout(SILENCE_SECONDS)
    return str(node_id), channel


def join(connection: socket.socket, key: str, node_id: str, tls: Endpoint | None) -> Channel:
    """The worker's side. Returns the channel to the head, or raises ConnectionError."""
    channel, ours = _prepare(connection), _challenge(tls)
    theirs = _receive(channel).get("challenge")
    kind = _kind_of_link(tls, theirs)
    channel.send({"node": node_id, "challenge": ours, "proof": _proof(key, "worker", kind, theirs, node_id)})
    _check(_receive(channel), _proof(key, "head", kind, ours))
    if tls and kind == _ENCRYPTED:
        channel = tls.wrap(connection)
        channel.send({"node": node_id})
    connection.settimeout(SILENCE_SECONDS)
    return channel


def endpoint(certificate: Certificate | None, *, is_head: bool) -> Endpoint | None:
    """Loads `ssl` only if there is a certificate, which keeps the daemon of a single node small."""
    if certificate is None:
        return None
    try:
        from .tls import Endpoint
    except ImportError as error:
        raise AgentError(
            f"The node's Python ({sys.executable}) has no `ssl` module, which a task with several nodes needs to "
            "encrypt the link between them. Use an image or a host whose Python has it."
        ) from error
    return Endpoint(certificate, is_head=is_head)


def _prepare(connection: socket.socket) -> Channel:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.settimeout(_HANDSHAKE_SECONDS)
    return Channel.over(connection)


def _challenge(tls: Endpoint | None) -> str:
    return (_OFFERS_TLS if tls else "") + os.urandom(16).hex()


def _kind_of_link(tls: Endpoint | None, their_challenge: object) -> object:
    return _ENCRYPTED if tls and str(their_challenge).startswith(_OFFERS_TLS) else _PLAIN


def _proof(key: str, *parts: object) -> str:
    return hmac.new(key.encode(), repr(parts).encode(), "sha256").hexdigest()


def _receive(channel: Channel) -> Message:
    try:
        return channel.receive(_LARGEST_FRAME)[0]
    except AgentError as error:
        raise ConnectionError("the peer refused") from error


def _check(message: Message, expected: str) -> None:
    if not hmac.compare_digest(str(message.get("proof")).encode("ascii", "replace"), expected.encode()):
        raise ConnectionError("the peer does not have the cluster's key")
