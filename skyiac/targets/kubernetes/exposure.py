"""What a policy asks of a task's objects. They are read as compiled, since `pod_config` can change anything."""

from collections.abc import Sequence

from skyiac.graph import Resource
from skyiac.targets.api.placement import Exposure
from skyiac.targets.kubernetes import images, names


def exposure(resources: Sequence[Resource]) -> Exposure:
    pods = [one.inputs for one in resources if one.type == names.POD]
    containers = [one for pod in pods for key in ("initContainers", "containers") for one in pod["spec"].get(key, ())]
    has_ingress = any(one.type == names.INGRESS for one in resources)
    services = [one.inputs["spec"] for one in resources if one.type == names.SERVICE]
    outward = [spec for spec in services if has_ingress or spec.get("type") == "LoadBalancer"]
    defaults = (images.DEFAULT, images.DEFAULT_WITH_CUDA, None)
    return Exposure(
        images=sorted({str(one["image"]) for one in containers if one.get("image") not in defaults}),
        labels=[key for pod in pods[:1] for key, value in pod["metadata"].get("labels", {}).items() if value],
        public_ports=[str(port["port"]) for spec in outward for port in spec.get("ports", ())],
    )
