"""Runs commands as one of a node's, in the environment that the user's login has on its host."""

from collections.abc import Sequence
from dataclasses import dataclass

from skyiac.agent.node.processes import GRANTED_GPUS
from skyiac.targets.hosts.nodes import HostNode
from skyiac.targets.ssh.on_node.host import GPUS
from skyiac.transport import Stream

# Setups and shells too see only those that are claimed, which may be others after each start.
_WITH_ITS_GPUS = f"""\
gpus=$(cat "$0") || exit
exec env {GRANTED_GPUS}="$gpus" CUDA_VISIBLE_DEVICES="$gpus" CUDA_DEVICE_ORDER=PCI_BUS_ID "$@"
"""


@dataclass(frozen=True)
class HostTransport:
    node: HostNode

    def open(self, argv: Sequence[str]) -> Stream:
        return self.node.rpc.login.open(self._in_the_node(argv))

    def attach(self, argv: Sequence[str]) -> int:
        return self.node.rpc.login.attach(self._in_the_node(argv))

    def _in_the_node(self, argv: Sequence[str]) -> list[str]:
        variables = (f"{name}={value}" for name, value in self.node.folder.variables().items())
        return ["sh", "-c", _WITH_ITS_GPUS, str(self.node.folder.path / GPUS), *variables, *argv]
