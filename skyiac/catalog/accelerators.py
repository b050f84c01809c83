"""One name and one size for each accelerator, whatever a cloud or a driver calls it."""

_BY_SIZE = {
    8: "P4",
    16: "T4 T4g P100 V100",
    24: "L4 A10 A10G",
    32: "V100-32GB",
    40: "A100",
    48: "A40 L40 L40S",
    80: "A100-80GB H100 H100-MEGA",
    96: "RTXPRO6000 Trainium2",
    141: "H200",
    180: "B200",
    192: "MI300 MI300X",
}
GIGABYTES = {name: size for size, names in _BY_SIZE.items() for name in names.split()}

_MAKERS_BY_PREFIX = {
    "MI": "amd",
    "Radeon": "amd",
    "tpu": "google",
    "Inferentia": "aws",
    "Trainium": "aws",
    "Gaudi": "intel",
}


def name_and_memory(name: str, mebibytes: float | None) -> tuple[str, int | None]:
    """Returns SkyPilot's name for an accelerator, and its memory in GB. The memory is part of some names, because AWS
    gives one name to both sizes of the A100 and the V100.
    """
    name = name.replace("RTX PRO Server ", "RTXPRO").replace("RTX PRO ", "RTXPRO")
    reported = round(mebibytes / 1024) if mebibytes else None
    name = f"{name}-{reported}GB" if f"{name}-{reported}GB" in GIGABYTES else name
    return name, GIGABYTES.get(name, reported)


def maker(name: str) -> str:
    return next((company for prefix, company in _MAKERS_BY_PREFIX.items() if name.startswith(prefix)), "nvidia")
