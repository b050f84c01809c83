"""The Pulumi plugin `pulumi-resource-skyiac`, for resources that no cloud provides."""

from skyiac.targets.api.provider import KEYS_VARIABLE as KEYS_VARIABLE

VERSION = "1.0.0"
"""Of the resource schema. It is not skyiac's version, because a new one would show up in every plan."""
