"""The resources of SSH pools and Slurm clusters."""

from contextlib import suppress

from skyiac.errors import SkyiacError
from skyiac.provider.records import Note, Properties
from skyiac.targets.slurm import names as slurm
from skyiac.targets.ssh import names as ssh


class Claim(Note):
    """A share of some hosts, with a node on each."""

    replaced_by: tuple[str, ...] = ssh.REPLACED_BY

    def create(self, inputs: Properties) -> tuple[str, Properties]:
        from skyiac.targets.ssh.claiming import claim

        outputs = claim(inputs)
        return outputs["claimId"], outputs

    def read(self, state: Properties) -> Properties | None:
        from skyiac.targets.ssh.observe import look

        with suppress(SkyiacError):  # out of reach is not gone
            if any(one and one["state"] == "gone" for one in look(state)):
                return None
        return state

    def update(self, state: Properties, inputs: Properties) -> Properties:
        from skyiac.targets.ssh.claiming import update

        return update(state, inputs)

    def delete(self, state: Properties) -> None:
        from skyiac.targets.ssh.claiming import release

        release(state)


class Allocation(Note):
    """Its id is the Slurm job's."""

    replaced_by: tuple[str, ...] = slurm.REPLACED_BY

    def create(self, inputs: Properties) -> tuple[str, Properties]:
        from skyiac.targets.slurm.allocating import submit

        outputs = submit(inputs)
        return outputs["jobId"], outputs

    def read(self, state: Properties) -> Properties | None:
        from skyiac.targets.slurm.observe import has_gone, is_over, look

        seen = look(state)
        return None if is_over(seen) or any(map(has_gone, seen["ranks"])) else state

    def update(self, state: Properties, inputs: Properties) -> Properties:
        return {**state, **inputs}

    def delete(self, state: Properties) -> None:
        from skyiac.targets.slurm.allocating import release

        release(state)


class SharedFolder(Note):
    replaced_by: tuple[str, ...] = ("folder",)

    def create(self, inputs: Properties) -> tuple[str, Properties]:
        _ask(inputs, "create_data", owner=inputs["owner"])
        return inputs["folder"], inputs

    def read(self, state: Properties) -> Properties | None:
        return None if _ask(state, "has_gone") else state

    def delete(self, state: Properties) -> None:
        _ask(state, "delete_data", owner=state["owner"])


def _ask(folder: Properties, operation: str, **arguments: str) -> object:
    from skyiac.targets.slurm.cluster import rpc

    return rpc(folder.get("login", {})).call(operation, b"", folder=folder["folder"], **arguments)
