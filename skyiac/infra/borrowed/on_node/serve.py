"""The steward: it does for one client what must be done beside the nodes, and leaves no copy of itself."""

from __future__ import annotations

import importlib
import os
import pwd
import sys

from skyiac.agent import trees
from skyiac.agent.wire import AgentError, Channel


def user() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return str(os.getuid())


def require_user(expected: str) -> None:
    """Another user could not see the nodes, which would then seem to have gone."""
    if expected != user():
        raise AgentError(f"the nodes are {expected}'s, and you are logged in as {user()}. Log in as {expected}.")


def serve(module: str) -> None:
    """The module's `OPERATIONS` are the functions that may be called."""
    operations = {one.__name__: one for one in importlib.import_module(module).OPERATIONS}
    channel = Channel(sys.stdin.buffer, sys.stdout.buffer)
    while True:
        try:
            request, payload = channel.receive()
        except ConnectionError:
            return
        operation = request.pop("op")
        try:
            if operation == "fetch":
                _send(channel, request["path"])
            else:
                channel.send({"answer": operations[operation](**request, **({"payload": payload} if payload else {}))})
        except ConnectionError:
            return
        except (AgentError, OSError) as error:
            channel.send({"error": str(error)})


def _send(channel: Channel, path: str) -> None:
    exists = os.path.exists(path)
    channel.send({"exists": exists})
    if exists:
        trees.send_tree(channel, path)
