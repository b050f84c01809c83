"""`network_tier: best`: what a pod needs in order to use the fast fabric that its nodes offer."""

import json
from collections.abc import Sequence

from skyiac.targets.kubernetes.accelerators import NVIDIA
from skyiac.targets.kubernetes.names import Manifest

_EFA = "vpc.amazonaws.com/efa"
_MELLANOX = {"NCCL_IB_HCA": "mlx5", "UCX_NET_DEVICES": ",".join(f"mlx5_{n}:1" for n in range(8))}
_COREWEAVE = {"NCCL_SOCKET_IFNAME": "eth0", "NCCL_IB_HCA": "ibp", "UCX_TLS": "tcp", "UCX_NET_DEVICES": "eth0"}
_GKE_TUNERS = {"a3-ultragpu-8g": "a3u", "a4-highgpu-8g": "a4"}


def patch_for(nodes: Sequence[Manifest], gpus: int) -> tuple[str, Manifest] | None:
    """The fabric's name and a patch for the pod, from the first of these nodes that has one."""
    for node in nodes:
        labels, has = node["metadata"].get("labels", {}), node["status"].get("allocatable", {})
        if (devices := int(has.get(_EFA, 0))) > 0:
            share = max(1, devices * gpus // max(1, int(has.get(NVIDIA, 0))))
            return "EFA", _patch({"FI_PROVIDER": "efa"}, {_EFA: share})
        if has.get("rdma/ib", "0") != "0":
            return "InfiniBand", _patch(_COREWEAVE, {"rdma/ib": 1})
        if has.get("nvidia.com/rdma_ib", "0") != "0":
            return "InfiniBand", _patch(_MELLANOX, {"nvidia.com/rdma_ib": max(1, gpus)})
        if any(key.startswith("nebius.com/") for key in labels) and has.get(NVIDIA) == "8":
            return "InfiniBand", _patch(_MELLANOX, {})
        if (tuner := _GKE_TUNERS.get(labels.get("node.kubernetes.io/instance-type"))) and gpus == 8:
            return "GPUDirect RDMA", _gpudirect_rdma(tuner)
    return None


def _patch(variables: dict[str, str], devices: dict[str, int], **more: object) -> Manifest:
    amounts = {name: str(count) for name, count in devices.items()}
    container = {
        "env": [{"name": name, "value": value} for name, value in variables.items()],
        "resources": {"requests": amounts, "limits": amounts},
        "securityContext": {"capabilities": {"add": ["IPC_LOCK"]}},  # RDMA pins memory
    }
    return {"spec": {"containers": [{**container, **more}]}}


def _gpudirect_rdma(tuner: str) -> Manifest:
    """The networks have the names that Google's guide gives them."""
    networks = ["default", "gvnic-1", *(f"rdma-{n}" for n in range(8))]
    folders = {"nvidia": "/usr/local/nvidia", "gib": "/usr/local/gib"}
    variables = {
        "LD_LIBRARY_PATH": "/usr/local/nvidia/lib64",
        "NCCL_NET": "gIB",
        "NCCL_CROSS_NIC": "0",
        "NCCL_NET_GDR_LEVEL": "PIX",
        "NCCL_P2P_NET_CHUNKSIZE": "131072",
        "NCCL_NVLS_CHUNKSIZE": "524288",
        "NCCL_IB_ADAPTIVE_ROUTING": "1",
        "NCCL_IB_QPS_PER_CONNECTION": "4",
        "NCCL_IB_TC": "52",
        "NCCL_IB_FIFO_TC": "84",
        "NCCL_TUNER_CONFIG_PATH": f"/usr/local/gib/configs/tuner_config_{tuner}.txtpb",
    }
    patch = _patch(variables, {}, volumeMounts=[{"name": name, "mountPath": path} for name, path in folders.items()])
    patch["spec"]["volumes"] = [
        {"name": name, "hostPath": {"path": f"/home/kubernetes/bin/{name}"}} for name in folders
    ]
    interfaces = [{"interfaceName": f"eth{n}", "network": network} for n, network in enumerate(networks)]
    notes = {"networking.gke.io/default-interface": "eth0", "networking.gke.io/interfaces": json.dumps(interfaces)}
    return {"metadata": {"annotations": notes}, **patch}
