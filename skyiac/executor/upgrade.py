"""Upgrades the daemons of a cluster, and gives them the certificate with which they encrypt their link.

These functions change nodes, so only the holder of the stack's lock may call them. Each takes all nodes of a cluster,
with the head first.
"""

from __future__ import annotations

import logging
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from skyiac.agent.protocol import capabilities
from skyiac.agent.protocol import operations as ops
from skyiac.errors import SkyiacError
from skyiac.executor.connection import Connection, connected, on_each
from skyiac.targets.api.nodes import Node
from skyiac.targets.api.target import Target

if TYPE_CHECKING:
    from skyiac.agent.protocol.messages import Certificate

_log = logging.getLogger(__name__)


def upgrade_idle_agents(target: Target, nodes: Sequence[Node]) -> bool:
    """Upgrades a cluster's older daemons if it has no job, and restarts any daemon that hangs.

    Returns False if the cluster is busy and an upgrade is still due.
    """
    with connected(target, nodes) as connections:
        _revive(connections)
        if older := _older(connections):
            if not _is_idle(connections, must_be_configured=True):
                return False
            _upgrade(older)
        _encrypt_link(connections)
    return True


def prepare_for_work(connections: Sequence[Connection]) -> None:
    """Makes the daemons able to take a job or settings. A busy cluster is upgraded only where that is needed."""
    _revive(connections)
    if (older := _older(connections)) and _is_idle(connections, must_be_configured=False):
        _upgrade(older)
    elif unable := [node for node in older if not node.capabilities >= capabilities.NEEDED_FOR_WORK]:
        queue = connections[0].request(ops.QUEUE({"known": sys.maxsize, "secrets": True}))
        if needing_secrets := queue["needing_secrets"]:
            raise SkyiacError(
                f"The agent on {unable[0].node.name} is of an earlier release and must be restarted, but it holds the "
                f"secrets of job {needing_secrets[0]} in its memory. Wait for that job, or cancel it. "
                "`skyiac ssh` works meanwhile."
            )
        _upgrade(unable)
    for connection in connections:
        if missing := capabilities.NEEDED_FOR_WORK - connection.capabilities:
            raise SkyiacError(
                f"The agent on {connection.node.name} lacks {', '.join(sorted(missing))}, and replacing it would lose "
                "other capabilities. Upgrade skyiac, or use the release that started the node."
            )
    _encrypt_link(connections)


def certificate_from_head(head: Connection, stored: Certificate | None) -> Certificate | None:
    """Returns the certificate for a head's workers, and first gives the head a new one if it has `stored` none."""
    if stored is None and capabilities.TLS in head.capabilities:
        _log.debug("%s: creating the cluster's certificate", head.node.name)
        return head.configure({"certificate": new_certificate()})["certificate"]
    return stored


def new_certificate() -> Certificate:
    """P-256 works with every TLS library that Python 3.8 supports. The dates allow any clock on a node."""
    from datetime import datetime

    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, pem = ec.generate_private_key(ec.SECP256R1()), serialization.Encoding.PEM
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "skyiac cluster")])
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=datetime(1970, 1, 1),
        not_valid_after=datetime(9999, 12, 31),
    ).sign(key, hashes.SHA256())
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return {"public": certificate.public_bytes(pem).decode(), "private": private.decode()}


def _revive(connections: Sequence[Connection]) -> None:
    on_each(lambda node: node.greet(ops.REVIVE), [node for node in connections if node.is_hung])


def _older(connections: Sequence[Connection]) -> list[Connection]:
    return [connection for connection in connections if capabilities.is_older(connection.capabilities)]


def _is_idle(connections: Sequence[Connection], *, must_be_configured: bool) -> bool:
    answers = on_each(lambda connection: connection.request(ops.IDLE({})), connections)
    is_idle = all(answer["is_idle"] and (answer["is_configured"] or not must_be_configured) for answer in answers)
    _log.debug("%s: the cluster has older daemons, and is %s", connections[0].node.name, "idle" if is_idle else "busy")
    return is_idle


def _upgrade(connections: Sequence[Connection]) -> None:
    on_each(lambda connection: connection.greet(ops.UPGRADE), connections)


def _encrypt_link(connections: Sequence[Connection]) -> None:
    """Gives the certificate to configured nodes that lack it. Their links then reconnect, which no job notices."""
    head, *others = connections
    workers = [worker for worker in others if worker.is_configured and capabilities.TLS in worker.capabilities]
    if not (workers and head.is_configured and capabilities.TLS in head.capabilities):
        return
    if lacking := [
        worker for worker in workers if worker.certificate is None or worker.certificate != head.certificate
    ]:
        certificate = certificate_from_head(head, head.configure({})["certificate"])
        on_each(lambda worker: worker.configure({"certificate": certificate}), lacking)
