"""The one task that the batch job runs on each node. The node lasts as long as it does."""

from __future__ import annotations

import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress

from skyiac.agent.container.init import leave
from skyiac.agent.node import processes
from skyiac.agent.node.paths import read_json, remove, touch, write_json
from skyiac.agent.protocol.wire import Message
from skyiac.targets.hosts.on_node import abilities, shims
from skyiac.targets.hosts.on_node.bootstrap import bootstrap
from skyiac.targets.slurm.on_node.door import open_door
from skyiac.targets.slurm.on_node.layout import TIME_IS_UP, Allocation, filled_in

_ROUND_SECONDS, _EMPTYING_SECONDS = 0.5, 60
_NOTICE_SECONDS = 60
"""Of the 90 or more that are left when Slurm warns of the time limit."""
# With those of this step, a script's own srun would get one task's share, and a trainer would take it for its launcher.
_OF_THE_JOB = re.compile(
    r"SLURM_(CONF\w*|JOB_?ID|JOB_\w+|NODELIST|NNODES|CLUSTER_NAME|SUBMIT_\w+|GPUS_ON_NODE|MEM_PER_NODE)"
)
_OF_THE_STEP = ("SLURM_", "SRUN_", "PMI_", "PMIX_")


def main() -> None:
    own, rank = Allocation(sys.argv[1]), int(os.environ["SLURM_PROCID"])
    keeper = _Keeper(own, rank, read_json(own.order))

    def on_sigterm(*_: object) -> None:
        if not keeper.is_leaving.is_set():
            keeper.is_leaving.set()
            write_json(own.mark(rank, "leaving"), time.time())

    signal.signal(signal.SIGTERM, on_sigterm)
    try:
        keeper.start()
        keeper.stay()
    except OSError as error:
        write_json(own.mark(rank, "failed"), str(error))
        sys.exit(1)
    finally:
        with suppress(OSError):
            touch(own.mark(rank, "left"))


class _Keeper:
    def __init__(self, own: Allocation, rank: int, order: Message) -> None:
        self._own, self._rank, self._order, self._node = own, rank, order, own.node(rank)
        self._ranks = range(int(order["nodes"]))
        self._opener: subprocess.Popen[bytes] | None = None
        self.is_leaving = threading.Event()

    def start(self) -> None:
        node, order, host = self._node, self._order, os.environ.get("SLURMD_NODENAME", socket.gethostname())
        in_container = bool(order.get("image"))
        bootstrap(node, order["userHome"], in_container=in_container)
        shims.guard_sudo(node, None)
        address = abilities.own_address(host, os.environ.get("SLURM_LAUNCH_NODE_IPADDR", ""))
        self._set_variables()
        os.chdir(node.agent.folder)
        open_door()
        record = {"host": host, "address": address, "python": sys.executable, "at": time.time()}
        write_json(str(node.record_file), {**record, "nodeId": f"{order['allocationId']}-{self._rank}"})

    def _set_variables(self) -> None:
        """Set only now, so that the agent does not count this process among those that it ends."""
        for name in [name for name in os.environ if name.startswith(_OF_THE_STEP) and not _OF_THE_JOB.fullmatch(name)]:
            del os.environ[name]
        if tmpdir := filled_in(self._order.get("tmpdir", "")):
            os.makedirs(tmpdir, exist_ok=True)
            os.environ["TMPDIR"] = tmpdir
        granted = os.environ.get("CUDA_VISIBLE_DEVICES", "")
        os.environ.update(self._node.variables(), **{processes.SPARED: "1", processes.GRANTED_GPUS: granted})

    def stay(self) -> None:
        state = self._node.agent
        while os.path.isdir(state.folder) and not state.halted_by():
            there = os.listdir(self._own.path)
            if self._own.parcel.name in there:
                self._see_to_parcel()
            if TIME_IS_UP in there and not os.path.exists(state.notice):
                write_json(state.notice, _NOTICE_SECONDS)
            if self.is_leaving.wait(_ROUND_SECONDS):
                leave(state)
                break
        deadline = time.monotonic() + _EMPTYING_SECONDS * (not os.path.exists(state.notice))
        while state.halted_by() and self._node.home.exists() and time.monotonic() < deadline:
            if self.is_leaving.wait(0.1):  # meanwhile the agent empties the node, which the step's end would cut short
                break
        processes.kill_all(processes.NODE_VARIABLE, state.folder)

    def _see_to_parcel(self) -> None:
        own, state = self._own, self._node.agent
        if self._opener is None:
            records = list(filter(None, map(own.record, self._ranks)))
            if len(records) == len(self._ranks):
                write_json(state.peers_file, [record["address"] for record in records])
                self._opener = subprocess.Popen(
                    [*state.command("parcel"), str(self._rank), str(own.parcel), os.path.join(state.folder, "refusal")]
                )
        elif self._opener.poll() and not self.is_leaving.is_set():
            remove(str(own.parcel))
            with open(os.path.join(state.folder, "refusal")) as file:
                raise OSError(file.read().partition("skyiac: ")[2])
        elif self._rank == 0 and all(os.path.exists(own.node(rank).agent.deferred_job_opened) for rank in self._ranks):
            remove(str(own.parcel))  # it holds secrets
