"""The Pulumi plugin `pulumi-resource-skyiac`, for resources that no cloud provides."""

from skyiac.targets.api.provider import KEYS_VARIABLE as KEYS_VARIABLE

VERSION = "1.0.0"
"""The version of the resource schema. It is not skyiac's, because each new version would show up in every plan."""
