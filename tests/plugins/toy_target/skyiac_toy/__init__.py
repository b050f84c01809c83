"""The smallest target plugin. Its nodes are folders on this machine, which it treats as if they were elsewhere."""

from skyiac.targets.api import Descriptor

NODE = "skyiac:toy:Node"

DESCRIPTOR = Descriptor(
    name="toy",
    interface_version=1,
    target="skyiac_toy.target:ToyTarget",
    type_prefixes=("skyiac:toy:",),
    aliases=("plaything",),
    config="skyiac_toy.config:ToyConfig",
    safe_settings=("hourly_usd",),
    resource_types={NODE: "skyiac_toy.provider:ToyNode"},
    controller_settings=("root",),
)
