"""Asks a server whether it is ready, from the node on which it runs."""

from __future__ import annotations

import http.client
import string
from typing import Mapping

from . import listeners
from .layout import NodeState, StepFiles
from .wire import Message


def problem_with(state: NodeState, job: Message, secrets: Mapping[str, str]) -> str | None:
    """None if the job's own server answers 200. Another's is not asked, since the probe may hold a secret."""
    probe, address = job["server"], job["addresses"][0]
    own = [
        StepFiles(state.job(job["id"]), "run", job["restart"]),
        *(one for one in state.steps() if one.phase == "setup"),
    ]

    def why_not_own() -> str | None:
        scripts, is_shared = [step.script for step in own], bool(state.settings()["mount_root"])
        is_anothers = listeners.is_anothers(address, probe["port"], scripts, is_shared_machine=is_shared)
        return f"another program listens on port {probe['port']}" if is_anothers else None

    return why_not_own() or _ask(probe, address, secrets) or (None if job["ready_at"] else why_not_own())


def _ask(probe: Message, address: str, secrets: Mapping[str, str]) -> str | None:
    """Secrets are put in only here, and what is returned never holds one."""

    def filled(text: str) -> str:
        return string.Template(text).safe_substitute(secrets)

    headers = {name: filled(value) for name, value in probe["headers"].items()}
    body = None if probe["body"] is None else filled(probe["body"]).encode()
    if body is not None and "content-type" not in map(str.lower, headers):
        headers["Content-Type"] = "application/json"
    # At the node's own address, since a server that listens only on localhost is of no use to anyone.
    connection = http.client.HTTPConnection(address, probe["port"], timeout=probe["timeout_seconds"])
    try:
        connection.request("GET" if body is None else "POST", filled(probe["path"]), body, headers)
        status = connection.getresponse().status
        return None if status == 200 else f"{probe['path']} answers {status}"
    except ConnectionRefusedError:
        return f"nothing listens on {address}:{probe['port']}"
    except (OSError, ValueError, http.client.HTTPException) as error:
        return f"{probe['path']} cannot be asked for ({type(error).__name__})"
    finally:
        connection.close()
