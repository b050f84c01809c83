"""What every cloud compiles alike: how to reach the machines, their tags, and their boot script."""

import json
import math
import re
from functools import cache
from pathlib import Path
from typing import Any

from skyiac.catalog.accelerators import maker
from skyiac.errors import SkyiacError
from skyiac.graph import Resource
from skyiac.names import digest, first_few
from skyiac.spec.idle import IDLE_MINUTES, idle_event
from skyiac.targets.api.placement import Placement
from skyiac.targets.vm import names
from skyiac.targets.vm.cloud import Watchdog
from skyiac.targets.vm.order import InstanceRequest

_HERE = Path(__file__).parent
_TOO_OLD_FOR_THE_OPEN_DRIVER = ("V100", "V100-32GB", "P100", "P4", "K80", "M60")


def nvidia_gpus(placement: Placement) -> int:
    return sum(math.ceil(count) for name, count in placement.gpus.items() if maker(name) == "nvidia")


def takes_the_gpu_image(placement: Placement) -> bool:
    """The others get plain Ubuntu, and NVIDIA's closed driver when they are furnished."""
    return nvidia_gpus(placement) > 0 and not placement.gpus.keys() & set(_TOO_OLD_FOR_THE_OPEN_DRIVER)


def default_image_note(placement: Placement) -> str:
    if takes_the_gpu_image(placement):
        return "Ubuntu 24.04 with NVIDIA's driver"
    return "Ubuntu 24.04" + ", which gets NVIDIA's driver on first use" * bool(nvidia_gpus(placement))


def checked_image(image: dict[str, Any], order: InstanceRequest, note: str) -> str:
    """Returns what the plan says of it."""
    name = image["id"].rpartition("/")[2]
    if image["gigabytes"] > order.disk_gb:
        raise SkyiacError(f"the image {name} needs a disk_size of at least {image['gigabytes']}.")
    if image["arch"] in {"x86_64", "arm64"} - {order.arch}:
        raise SkyiacError(f"the image {name} is for {image['arch']}. Add `arch: {image['arch']}` to the resources.")
    return note if name == names.NOT_LOOKED_UP else f"{note} ({name})"


def access(order: InstanceRequest, placement: Placement, **own: Any) -> Resource:
    """It holds what observing and connecting need, so that `destroy` can work from the state alone."""
    inputs = {
        "owner": order.owner,
        "cluster": order.cluster,
        "region": placement.region,
        "zone": placement.zone,
        "isPrivate": order.is_private,
        "proxyCommand": order.proxy_in(placement.region or "").strip(),
        "sshSeconds": order.ssh_seconds,
        "ports": list(order.ports),
        "hosts": placement.hosts,
        "cpus": placement.cpus or 8,
        "gpus": sum(map(math.ceil, placement.gpus.values())),
        "nvidia": nvidia_gpus(placement) > 0,
        "container": order.container,
        "dockerOptions": list(order.docker_options),
        **own,
    }
    return Resource(type=names.access_type(placement.infra), name=order.task, inputs=inputs)


def disks(order: InstanceRequest, devices: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """For the Access: how a node finds each of its disks."""
    only_read = {one.name for one in order.disks} - {one.data.name for one in order.mounts if one.data and one.writes}
    found = {name: {**device, "readOnly": name in only_read} for name, device in devices.items()}
    return {"disks": found} if found else {}


def must_reach(order: InstanceRequest) -> str:
    return f", which must be allowed to use {first_few(list(order.grants))}" * bool(order.grants)


def node_tags(order: InstanceRequest, placement: Placement, rank: int, *facts: object) -> dict[str, str]:
    """`facts` are what else the node is made of. They are not its inputs, which a new release may write otherwise."""
    machine = [placement.zone or placement.region, placement.instance_type, placement.accelerators, placement.spot]
    software = [order.container, order.docker_options, order.identity]
    spec = digest([machine, software, order.disk_gb, order.disk_tier, order.fast_network, order.is_private, facts])
    return order.tags | {names.RANK: str(rank), names.SPEC: spec[:16]}


def boot_script(order: InstanceRequest, watchdog: Watchdog, *, can_stop: bool, **facts: object) -> str:
    """Returns a script for root that installs and starts the watchdog. `facts` go into the config of its `Platform`.

    The script holds no secret, and little else, since it cannot be changed once the node exists.
    """
    timers = order.timers
    if not timers.get("autostop") and (event := idle_event(order.idle_default, can_stop=can_stop)):
        timers = timers | {"autostop": {"idle_minutes": IDLE_MINUTES, "down": event == "down"}}
    if watchdog.bills_when_off:
        facts["tpu"] = True  # the watchdog's name for a node that it must not merely power off
    config = json.dumps({"timers": timers, "spot": False, **facts}, sort_keys=True)
    files = {"watchdog.py": _compact(_HERE / "on_node" / "watchdog.py"), "config.json": config}
    module = watchdog.platform_api
    files["platform_api.py"] = _compact(module) if watchdog.is_compacted else module.read_text()
    written = "".join(f"cat >{name} <<'END_OF_FILE'\n{text}\nEND_OF_FILE\n" for name, text in files.items())
    template = "boot.sh" if watchdog.uses_systemd else "boot-without-systemd.sh"
    return (_HERE / "on_node" / template).read_text().replace("# FILES\n", written)


@cache
def _compact(path: Path) -> str:
    """EC2 takes 16 KB of user data."""
    lines = (line for line in path.read_text().splitlines() if line and not re.match(r' *(#|""".*"""$)', line))
    return "\n".join(re.sub(r"^(?:    )+", lambda indent: " " * (len(indent[0]) // 4), line) for line in lines)
