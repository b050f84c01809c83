"""Reads from a claim that no pod has, through a small pod that lasts just that long."""

import os
import tarfile
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from skyiac.errors import SkyiacError
from skyiac.targets.kubernetes import endings, images, names
from skyiac.targets.kubernetes.api import api_for
from skyiac.targets.kubernetes.names import Address, Manifest
from skyiac.targets.kubernetes.transport import PodTransport

_LIFE_SECONDS = 3600
"""It ends by itself, should this command be killed."""
_START_SECONDS = 300
_PACK = 'cd /claim && if [ -e "$0" ]; then tar -cf - "$0"; else tar -cf - -T /dev/null; fi'


@contextmanager
def copy_from(claim: Address, name: str, like: Manifest | None) -> Iterator[Path]:
    """`like` is a pod that could write there."""
    address, api = claim.beside("Pod", f"skyiac-reader-{os.urandom(4).hex()}"), api_for(claim.context)
    api.call("POST", address.collection, _pod(address.name, claim.name, like["spec"] if like else {}))
    with tempfile.TemporaryDirectory(prefix="skyiac-artifacts-") as folder:
        try:
            _await_start(address)
            stream = PodTransport(address).open(["/bin/sh", "-c", _PACK, name])
            try:
                with tarfile.open(fileobj=stream.reader, mode="r|") as archive:
                    archive.extractall(folder, filter="tar")  # which keeps links, and writes through none
            except tarfile.TarError as error:
                raise SkyiacError(f"Could not read {claim}: {stream.close() or error}.") from None
            finally:
                stream.close()
        finally:
            api.delete(address)
        yield Path(folder, name)


def _pod(name: str, claim: str, like: Manifest) -> Manifest:
    own = like.get("containers", [{}])[0]
    # The secret for a private image goes with the task's pods, and the image with CUDA is large.
    is_configured = own.get("image") not in (None, images.DEFAULT_WITH_CUDA) and not like.get("imagePullSecrets")
    container = {
        "name": names.CONTAINER,
        "image": own["image"] if is_configured else images.DEFAULT,
        "command": ["sleep", str(_LIFE_SECONDS)],
        "resources": {"requests": {"cpu": "50m", "memory": "64M"}},
        "securityContext": {key: value for key, value in own.get("securityContext", {}).items() if key != "privileged"},
        "volumeMounts": [{"name": "claim", "mountPath": "/claim", "readOnly": True}],
    }
    spec = {
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "terminationGracePeriodSeconds": 0,
        "activeDeadlineSeconds": _LIFE_SECONDS,
        "securityContext": like.get("securityContext", {}),
        "containers": [container],
        "volumes": [{"name": "claim", "persistentVolumeClaim": {"claimName": claim}}],
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}


def _await_start(address: Address) -> None:
    deadline, why = time.monotonic() + _START_SECONDS, "it was deleted"
    while pod := api_for(address.context).get(address):
        if "running" in (state := endings.container_state(pod)):
            return
        if "terminated" in state or time.monotonic() > deadline:
            said = next(iter(state.values()), None) or endings.condition(pod, "PodScheduled")
            why = said.get("message") or said.get("reason") or "it stays pending"
            break
        time.sleep(0.2)
    raise SkyiacError(f"The pod that reads the artifacts did not start: {why}.")
