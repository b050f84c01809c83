"""The resource `skyiac:ssh:Claim`."""

from contextlib import suppress

from skyiac.errors import SkyiacError
from skyiac.targets.api.provider import Properties, ResourceHandler
from skyiac.targets.ssh import names
from skyiac.targets.ssh.claiming import claim, release, update
from skyiac.targets.ssh.observe import look


class Claim(ResourceHandler):
    """A share of some hosts, with a node on each."""

    replaced_by: tuple[str, ...] = names.REPLACED_BY

    def create(self, inputs: Properties) -> tuple[str, Properties]:
        outputs = claim(inputs)
        return outputs["claimId"], outputs

    def read(self, state: Properties) -> Properties | None:
        with suppress(SkyiacError):  # out of reach is not gone
            if any(one and one["state"] == "gone" for one in look(state)):
                return None
        return state

    def update(self, state: Properties, inputs: Properties) -> Properties:
        return update(state, inputs)

    def delete(self, state: Properties) -> None:
        release(state)
