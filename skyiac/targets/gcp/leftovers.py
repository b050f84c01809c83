"""Finds and deletes, by its exact name, what an interrupted apply made beside the machines."""

from urllib.parse import quote

from skyiac.graph import Resource
from skyiac.targets.gcp import api, names
from skyiac.targets.gcp.live import objects
from skyiac.targets.vm.cloud import Access


def _address(access: Access, resource: Resource) -> tuple[str, str, str] | None:
    """The service, the scope, and the path within that."""
    inputs = resource.inputs
    project = f"projects/{inputs.get('project', access['project'])}"
    match resource.type:
        case names.FIREWALL:
            return "COMPUTE", f"{project}/global", f"firewalls/{inputs['name']}"
        case names.PLACEMENT_POLICY:
            return "COMPUTE", f"{project}/regions/{access['region']}", f"resourcePolicies/{inputs['name']}"
        case names.ACCOUNT:
            return "IAM", project, f"serviceAccounts/{names.email_of(inputs['accountId'], access['project'])}"
        case names.BUCKET:
            return "STORAGE", "b", inputs["name"]
    return None


def exists(access: Access, resource: Resource) -> bool:
    address = _address(access, resource)
    return address is not None and api.call(address[0], "GET", "/".join(address[1:])) is not None


def delete(access: Access, resource: Resource) -> None:
    if address := _address(access, resource):
        service, scope, path = address
        for name in objects({"bucket": path}, "") if resource.type == names.BUCKET else ():
            api.call(service, "DELETE", f"b/{path}/o/{quote(name, safe='')}")
        operation = api.call(service, "DELETE", f"{scope}/{path}")
        api.finish(service, scope, operation if service == "COMPUTE" else None)
