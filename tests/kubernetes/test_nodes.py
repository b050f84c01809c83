"""Which nodes a request selects. The labels are as each platform's documents give them; no such node was run."""

import json

import pytest

from skyiac.spec.loading.load import load
from skyiac.spec.project import find_project
from skyiac.spec.tree import Findings
from skyiac.targets.api.placement import PlacementQuery
from skyiac.targets.kubernetes.fit import fit
from skyiac.targets.kubernetes.pods import pod_template
from skyiac.targets.kubernetes.settings import Settings

GKE, KARPENTER = "cloud.google.com/gke-accelerator", "karpenter.k8s.aws/instance-gpu-name"
GFD, COREWEAVE, NEBIUS = "nvidia.com/gpu.product", "gpu.nvidia.com/class", "nebius.com/gpu-name"
TYPE = "node.kubernetes.io/instance-type"


def node(labels, resource="nvidia.com/gpu", name="n", **more):
    has = {"cpu": "96", "memory": "1000Gi", resource: "8", **more}
    return {"metadata": {"name": name, "labels": labels}, "status": {"allocatable": has}}


@pytest.fixture
def compiled(machine):
    def compile_for(nodes, config=None, **resources):
        path = machine.write("t.yaml", json.dumps({"resources": resources, "config": {"kubernetes": config or {}}}))
        [task] = load(path, find_project()).tasks
        settings, findings = Settings(PlacementQuery(task, task.spec.resources.requests[0], "o-1"), "c"), Findings()
        fitted = fit(settings, nodes, findings)
        return str(findings.errors[0]) if findings.errors else pod_template(settings, fitted, "n")["spec"]

    return compile_for


def terms(spec):
    required = spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    return [{one["key"]: one["values"] for one in term["matchExpressions"]} for term in required["nodeSelectorTerms"]]


@pytest.mark.parametrize(
    ("label", "values", "wanted", "chosen"),
    [
        (GKE, ["nvidia-tesla-a100", "nvidia-a100-80gb"], "A100-80GB", ["nvidia-a100-80gb"]),
        (GKE, ["nvidia-h100-80gb", "nvidia-h100-mega-80gb"], "H100-MEGA", ["nvidia-h100-mega-80gb"]),
        (GKE, ["nvidia-l4", "nvidia-h200-141gb", "nvidia-tesla-a100"], "32GB+", ["nvidia-tesla-a100"]),
        (KARPENTER, ["a10g", "l4", "l40s"], "l4", ["l4"]),
        (GFD, ["NVIDIA-L40S", "NVIDIA-L4", "NVIDIA-L40"], "L40", ["NVIDIA-L40"]),
        (GFD, ["NVIDIA-H100-PCIe", "NVIDIA-H100-80GB-HBM3"], "H100", ["NVIDIA-H100-80GB-HBM3", "NVIDIA-H100-PCIe"]),
        (GFD, ["NVIDIA-H100-PCIe", "NVIDIA-H100-80GB-HBM3"], "H100-SXM", ["NVIDIA-H100-80GB-HBM3"]),
        (GFD, ["NVIDIA-RTX-PRO-6000-Blackwell-Server-Edition"], "RTXPRO6000", None),
        (GFD, ["A100-SXM4-40GB-MIG-1g.5gb", "A100-SXM4-40GB-SHARED", "A100-SXM4-40GB"], "A100", ["A100-SXM4-40GB"]),
        (GFD, ["NVIDIA-RTX-A6000"], "A6000", None),
        (COREWEAVE, ["H100_NVLINK_80GB"], "H100", None),
        (NEBIUS, ["H200"], "H200", None),
        ("skypilot.co/accelerator", ["a100-80gb"], "80GB", None),
    ],
)
def test_labels_are_read_from_the_nodes(compiled, label, values, wanted, chosen):
    spec = compiled([node({label: value}) for value in values], accelerators=wanted)
    assert terms(spec) == [{label: chosen or values}]
    assert spec["tolerations"] == [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}]


@pytest.mark.parametrize(
    ("config", "wanted", "term"),
    [
        ({"autoscaler": "gke"}, "T4", {GKE: ["nvidia-tesla-t4"]}),
        ({"dws": {"enabled": True}}, "h100", {GKE: ["nvidia-h100-80gb"]}),
        ({"autoscaler": "gke"}, "80GB+", {GKE: ["nvidia-h100-80gb"]}),
        ({"autoscaler": "gke"}, "H100-MEGA-80GB", {GKE: ["nvidia-h100-mega-80gb"]}),
        ({"autoscaler": "gke"}, "A100-SXM4-80GB", {GKE: ["nvidia-a100-80gb"]}),
        ({"autoscaler": "karpenter"}, "48GB+", {KARPENTER: ["l40s"]}),
        ({"autoscaler": "karpenter"}, "A100", {KARPENTER: ["a100"]}),
        ({"autoscaler": "karpenter"}, "A100-80GB", {KARPENTER: ["a100"], TYPE: ["p4de.24xlarge"]}),
        ({"autoscaler": "coreweave"}, "H100", {COREWEAVE: ["H100_NVLINK_80GB"]}),
        ({"autoscaler": "nebius"}, "L40s", {NEBIUS: ["L40S"]}),
    ],
)
def test_a_pool_that_is_scaled_to_zero(compiled, config, wanted, term):
    assert terms(compiled([], config, accelerators=wanted)) == [term]


def test_amd_tpus_and_nodes_with_no_label(compiled):
    amd = compiled(
        [node({"amd.com/gpu.product-name": "AMD_Instinct_MI300X_OAM"}, "amd.com/gpu")], accelerators="MI300:2"
    )
    assert amd["containers"][0]["resources"]["limits"] == {"amd.com/gpu": "2"}
    tpu = compiled([], {"autoscaler": "gke"}, accelerators="tpu-v5p-8")
    assert list(tpu["nodeSelector"].values()) == ["tpu-v5p-slice", "2x2x1"]
    assert tpu["containers"][0]["resources"]["limits"] == {"google.com/tpu": "4"}
    assert "skypilot.co/accelerator=h100" in compiled([node({})], accelerators="H100")


def test_spot_and_allowed_nodes(compiled):
    spot = {"eks.amazonaws.com/capacityType": "SPOT"}
    assert compiled([node(spot)], use_spot=True)["nodeSelector"] == spot
    gke = compiled([], {"autoscaler": "gke"}, use_spot=True)
    assert gke["nodeSelector"] == {gke["tolerations"][0]["key"]: "true"} == {"cloud.google.com/gke-spot": "true"}
    nodes = [node({"pool": "a", GKE: "nvidia-l4"}), node({"pool": "b", GKE: "nvidia-b200"})]
    allowed = {"allowed_nodes": {"label_selector": {"pool": "a"}}}
    assert terms(compiled(nodes, allowed, accelerators="L4")) == [{"pool": ["a"], GKE: ["nvidia-l4"]}]
    assert "has B200. It has L4:8" in compiled(nodes, allowed, accelerators="B200")


def test_defaults_shrink_to_a_small_node(compiled):
    [container] = compiled([node({GKE: "nvidia-l4"}, cpu="16", memory="32G")], accelerators="L4:4")["containers"]
    assert container["resources"]["requests"] == {"cpu": "6", "memory": "12G", "nvidia.com/gpu": "4"}


@pytest.mark.parametrize(
    ("offering", "count", "devices", "variable"),
    [
        (
            node({KARPENTER: "h100"}, **{"vpc.amazonaws.com/efa": "32"}),
            2,
            {"vpc.amazonaws.com/efa": "8"},
            "FI_PROVIDER",
        ),
        (node({COREWEAVE: "H100_NVLINK_80GB"}, **{"rdma/ib": "64"}), 8, {"rdma/ib": "1"}, "NCCL_IB_HCA"),
        (node({NEBIUS: "H100"}), 8, {}, "NCCL_IB_HCA"),
        (node({GFD: "H100", TYPE: "a3-ultragpu-8g"}), 8, {}, "NCCL_NET"),
    ],
)
def test_a_fast_fabric(compiled, offering, count, devices, variable):
    [container] = compiled([offering], accelerators=f"H100:{count}", network_tier="best")["containers"]
    assert container["resources"]["limits"] == {"nvidia.com/gpu": str(count), **devices}
    assert variable in [one["name"] for one in container["env"]] and "IPC_LOCK" in str(container["securityContext"])
    assert "securityContext" not in compiled([offering], accelerators=f"H100:{count}")["containers"][0]
