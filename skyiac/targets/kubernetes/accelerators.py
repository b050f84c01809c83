"""What nodes call their accelerators, and which of those a request means."""

import re
from dataclasses import dataclass

from skyiac.catalog.accelerators import GIGABYTES
from skyiac.spec.accelerators import Accelerator
from skyiac.targets.api import gpus
from skyiac.targets.kubernetes.names import Manifest

NVIDIA, AMD, TPU = "nvidia.com/gpu", "amd.com/gpu", "google.com/tpu"
RESOURCES = (NVIDIA, AMD, TPU)
TPU_LABEL, TPU_TOPOLOGY = "cloud.google.com/gke-tpu-accelerator", "cloud.google.com/gke-tpu-topology"

LABEL_OF_AUTOSCALER = {
    "generic": "skypilot.co/accelerator",
    "gke": "cloud.google.com/gke-accelerator",
    "karpenter": "karpenter.k8s.aws/instance-gpu-name",
    "coreweave": "gpu.nvidia.com/class",
    "nebius": "nebius.com/gpu-name",
}
_LABELS = (*LABEL_OF_AUTOSCALER.values(), TPU_LABEL, "nvidia.com/gpu.product", "amd.com/gpu.product-name")
_MEBIBYTE_LABELS = ("nvidia.com/gpu.memory", "karpenter.k8s.aws/instance-gpu-memory")
_BRANDS = (*gpus.BRANDS, "AMD", "INSTINCT")

# What each autoscaler's nodes are known to be labelled, the plainest of a model first.
_KNOWN_VALUES = {
    "gke": [
        *(f"nvidia-tesla-{model}" for model in ("p4", "t4", "p100", "v100", "a100")),
        *(f"nvidia-{model}" for model in ("l4", "h100-80gb", "h100-mega-80gb", "a100-80gb", "h200-141gb")),
        *(f"nvidia-{model}" for model in ("b200", "gb200", "gb300", "rtx-pro-6000")),
    ],
    "karpenter": ["t4", "l4", "a10g", "l40s", "v100", "a100", "h100", "h200", "b200"],
    "coreweave": ["L40", "L40S", "A100_PCIE_40GB", "H100_NVLINK_80GB", "A100_NVLINK_80GB", "H200", "B200"],
    "nebius": ["L40S", "H100", "H200", "B200"],
}
_PARTS_OF_A_GPU = ("MIG", "SHARED")

# By the name that a VM has: GKE's name, and the cores that it counts for each chip.
_TPU_NAMES = {
    "v6e": ("tpu-v6e-slice", 1),
    "v5litepod": ("tpu-v5-lite-podslice", 1),
    "v5lite": ("tpu-v5-lite-device", 1),
    "v5p": ("tpu-v5p-slice", 2),
    "v4": ("tpu-v4-podslice", 2),
}
_FLAT, _CUBE = {1: "1x1", 4: "2x2", 8: "2x4"}, {4: "2x2x1"}
TPU_SHAPES = {name: _FLAT if cores == 1 else _CUBE for name, cores in _TPU_NAMES.values()} | {"tpu7x": _CUBE}
"""Of a single host, by its chips."""


def _words(text: str) -> tuple[str, list[str]]:
    return gpus.split_name(text, _BRANDS)


@dataclass(frozen=True)
class Model:
    """An accelerator as a node's label has it."""

    resource: str
    label: str
    value: str
    labelled_gb: int | None = None

    @property
    def memory_gb(self) -> int | None:
        model, rest = _words(self.value)
        written = (int(word[:-2]) for word in rest if re.fullmatch(r"\d+GB", word))
        return next(written, None) or self.labelled_gb or GIGABYTES.get(model)

    @property
    def name(self) -> str:
        if self.resource == TPU or not self.label:
            return self.value
        model, rest = _words(self.value)
        if set(rest) & set(_PARTS_OF_A_GPU):
            return "-".join([model, *rest])
        has_more = model in ("A100", "V100") and self.memory_gb != GIGABYTES[model]
        return model + (f"-{self.memory_gb}GB" if has_more else "-MEGA" if "MEGA" in rest else "")

    def meets(self, wanted: Accelerator) -> bool:
        """By whole words, so that L4 is not L40S."""
        if wanted.is_by_memory:
            maker = self.resource.partition(".")[0]
            is_whole = not set(_words(self.value)[1]) & set(_PARTS_OF_A_GPU)
            return is_whole and self.memory_gb is not None and wanted.fits_memory(maker, self.memory_gb)
        (model, asked), (own, rest) = _words(wanted.name), _words(self.value)
        known = [*rest, f"{self.memory_gb}GB", *([] if "PCIE" in rest else ["SXM"])]
        is_same = own in (model, f"RTX{model}") or (self.resource == AMD and own == f"{model}X")
        is_whole = all(word in asked for word in rest if word in _PARTS_OF_A_GPU)
        asked = ["SXM" if word.startswith("SXM") else word for word in asked]
        return is_same and is_whole and all(any(word.startswith(part) for word in known) for part in asked)


def model_of(node: Manifest) -> Model | None:
    labels, has = node["metadata"].get("labels", {}), node.get("status", {}).get("allocatable", {})
    resource = next((one for one in RESOURCES if has.get(one, "0") != "0"), None)
    if resource is None:
        return None
    label = next((key for key in _LABELS if labels.get(key)), "")
    mebibytes = next((int(labels[key]) for key in _MEBIBYTE_LABELS if labels.get(key, "").isdigit()), 0)
    # The driver reports up to 7% less than the box says.
    nominal = next((size for size in sorted(GIGABYTES.values()) if 0.93 <= mebibytes / 1024 / size <= 1), None)
    return Model(resource, label, labels.get(label, f"unlabelled {resource}"), nominal or mebibytes // 1024 or None)


def scaled_from_zero(wanted: Accelerator, autoscaler: str) -> list[Model]:
    """What this autoscaler's nodes would be labelled, for a pool that has none to look at."""
    label = LABEL_OF_AUTOSCALER[autoscaler]
    known = [Model(NVIDIA, label, value) for value in _KNOWN_VALUES.get(autoscaler, ())]
    known += [Model(NVIDIA, label, "a100", 80)] if autoscaler == "karpenter" else []
    if fitting := [one for one in known if one.meets(wanted)]:
        return [min(fitting, key=lambda one: one.memory_gb or 0)]
    is_another_variant = any(_words(one.value)[0] == _words(wanted.name)[0] for one in known)
    if wanted.is_by_memory or autoscaler == "gke" or (is_another_variant and autoscaler != "coreweave"):
        return []
    value = wanted.name.upper() if autoscaler in ("coreweave", "nebius") else wanted.name.lower()
    return [Model(AMD if re.match(r"MI\d", value.upper()) else NVIDIA, label, value)]


def tpu_of(wanted: Accelerator) -> tuple[str, int] | None:
    """GKE's name for it, and its chips. None if it is no TPU."""
    name = wanted.name.lower()
    if (as_vm := re.fullmatch(r"tpu-(\w+)-(\d+)", name)) and as_vm[1] in _TPU_NAMES:
        return _TPU_NAMES[as_vm[1]][0], int(as_vm[2]) // _TPU_NAMES[as_vm[1]][1]
    return (name, int(wanted.count)) if name.startswith("tpu") else None
