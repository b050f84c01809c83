"""Creates and deletes nodes. This runs inside skyiac's Pulumi provider."""

import os
from pathlib import Path

from skyiac.targets.api import Folder, Properties, ResourceHandler


def id_of(folder: str) -> str | None:
    """Returns None if there is no node in the folder."""
    try:
        return Path(folder, "id").read_text()
    except FileNotFoundError:
        return None


class ToyNode(ResourceHandler):
    replaced_by = ("folder", "python")

    def create(self, inputs: Properties) -> tuple[str, Properties]:
        self.delete(inputs)  # whatever an interrupted create has left
        Folder(Path(inputs["folder"])).make()
        Path(inputs["folder"], "id").write_text(node_id := os.urandom(6).hex())
        return node_id, {**inputs, "nodeId": node_id}

    def read(self, state: Properties) -> Properties | None:
        return state if id_of(state["folder"]) == state["nodeId"] else None

    def update(self, state: Properties, inputs: Properties) -> Properties:
        return {**state, **inputs}

    def delete(self, state: Properties) -> None:
        Folder(Path(state["folder"])).delete()
