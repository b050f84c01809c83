"""Calls the toy cloud's API, and creates and deletes its machines inside skyiac's Pulumi provider."""

import json
import os
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

from skyiac.targets.api import Properties, ResourceHandler, SkyiacError


def call(method: str, path: str = "", body: object = None) -> Any:
    request = Request(f"{os.environ['TOYCLOUD_URL']}/{path}", json.dumps(body).encode(), method=method)
    try:
        with build_opener(ProxyHandler({})).open(request, timeout=60) as response:
            return json.load(response)
    except OSError as error:
        raise SkyiacError(f"The toy cloud failed: {error}") from error


class Machine(ResourceHandler):
    replaced_by = ("name", "region", "type")

    def create(self, inputs: Properties) -> tuple[str, Properties]:
        machine_id = call("POST", body=inputs)
        return machine_id, {**inputs, "machineId": machine_id}

    def read(self, state: Properties) -> Properties | None:
        return state if state["machineId"] in call("GET") else None

    def update(self, state: Properties, inputs: Properties) -> Properties:
        return {**state, **inputs}

    def delete(self, state: Properties) -> None:
        call("DELETE", state["machineId"])
