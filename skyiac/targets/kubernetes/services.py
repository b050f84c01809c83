"""How a task's pods are found: by each other, and at their `ports`. These outlive a replacement of the pods."""

from functools import reduce

from skyiac.graph import Resource
from skyiac.targets.kubernetes import names
from skyiac.targets.kubernetes.merge import patched
from skyiac.targets.kubernetes.names import Manifest
from skyiac.targets.kubernetes.pods import own_labels
from skyiac.targets.kubernetes.settings import Settings

MAX_PORTS = 100


def services(settings: Settings, namespace: str) -> list[Resource]:
    task, labels, mode = settings.query.task, own_labels(settings), settings.port_mode
    cluster = labels[names.CLUSTER]

    def resource(role: str, kind: str, spec: Manifest, notes: dict[str, str] | None = None) -> Resource:
        own = {"name": cluster if role == "peers" else f"{cluster}-ports", "namespace": namespace, "labels": labels}
        metadata = reduce(patched, [*settings.patches("custom_metadata"), own], {"annotations": notes or {}})
        version = "networking.k8s.io/v1" if kind == "Ingress" else "v1"
        manifest = {"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec}
        return names.resource_for(f"{task.name}-{role}", manifest, settings.context)

    found = []
    if task.spec.num_nodes > 1:
        spec = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {names.CLUSTER: cluster}}
        found.append(resource("peers", "Service", spec))
    ports = settings.service_ports
    if ports:
        spec = {
            "type": "LoadBalancer" if mode == "loadbalancer" else "ClusterIP",
            "selector": {names.CLUSTER: cluster, names.RANK: "0"},
            "ports": [{"name": f"port-{port}", "port": port, "targetPort": port, "protocol": "TCP"} for port in ports],
        }
        found.append(resource("ports", "Service", spec))
    if ports and mode == "ingress":
        paths = [
            {
                "path": f"/skyiac/{namespace}/{cluster}/{port}(/|$)(.*)",
                "pathType": "ImplementationSpecific",
                "backend": {"service": {"name": f"{cluster}-ports", "port": {"number": port}}},
            }
            for port in ports
        ]
        notes = {"nginx.ingress.kubernetes.io/use-regex": "true", "nginx.ingress.kubernetes.io/rewrite-target": "/$2"}
        found.append(
            resource("ingress", "Ingress", {"ingressClassName": "nginx", "rules": [{"http": {"paths": paths}}]}, notes)
        )
    return found
