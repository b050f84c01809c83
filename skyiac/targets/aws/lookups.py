"""What compiling needs to know of the account. Each answer is plain data, and is pinned."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from skyiac.errors import SkyiacError
from skyiac.targets.api.placement import UnavailableError
from skyiac.targets.aws.api import Api, filters, identity

_NO_IMAGE = ("InvalidAMIID.NotFound", "InvalidAMIID.Unavailable", "InvalidAMIID.Malformed")


def account() -> str:
    return str(identity()["Account"])


@cache
def image(region: str, wanted: str) -> dict[str, Any]:
    """`wanted` is an AMI's id, or the public parameter that holds the newest."""
    api, image_id = Api(region), wanted
    if wanted.startswith("/"):
        if not (answer := api.call("ssm", "get_parameter", Name=wanted, absent=["ParameterNotFound"])):
            raise UnavailableError(f"{region} does not have the default image. Name one in image_id.")
        image_id = answer["Parameter"]["Value"]
    if not (found := api.call("ec2", "describe_images", ImageIds=[image_id], absent=_NO_IMAGE).get("Images")):
        raise UnavailableError(f"{region} has no image {image_id} that your account may use. An AMI has one region.")
    root = [
        one for one in found[0].get("BlockDeviceMappings", ()) if one["DeviceName"] == found[0].get("RootDeviceName")
    ]
    size = root[0].get("Ebs", {}).get("VolumeSize", 0) if root else 0
    return {"id": image_id, "gigabytes": size, "arch": found[0].get("Architecture")}


@cache
def _subnets(region: str, vpcs: tuple[str, ...], names: tuple[str, ...]) -> list[dict[str, Any]]:
    api, vpc_id = Api(region), None
    if vpcs or not names:
        searches = [filters(vpc_id=vpc) if vpc.startswith("vpc-") else filters(name=vpc) for vpc in vpcs]
        answers = (
            api.call("ec2", "describe_vpcs", Filters=one)["Vpcs"] for one in searches or [filters(is_default="true")]
        )
        if not (found := next(filter(None, answers), None)):
            what = f"VPC named {' or '.join(vpcs)}" if vpcs else "default VPC"
            raise UnavailableError(f"{region} has no {what}. Name one that it has in config.aws.vpc_name.")
        if found[1:]:
            raise UnavailableError(f"{region} has several VPCs of that name. Give config.aws.vpc_name an id.")
        vpc_id = found[0]["VpcId"]
    listed = api.every("ec2", "describe_subnets", "Subnets", Filters=filters(vpc_id=vpc_id) if vpc_id else [])
    return [one for one in listed if not names or {one["SubnetId"], *_names(one)} & set(names)]


def _names(described: dict[str, Any]) -> list[str]:
    return [tag["Value"] for tag in described.get("Tags", ()) if tag["Key"] == "Name"]


def subnet(region: str, zone: str, vpcs: Sequence[str], names: Sequence[str], is_private: bool) -> dict[str, Any]:
    listed = _subnets(region, tuple(vpcs), tuple(names))
    there = [one for one in listed if zone in (one["AvailabilityZone"], one["AvailabilityZoneId"])]
    # One that gives out no public addresses usually has no route for them either.
    usable = [one for one in there if is_private or names or one["MapPublicIpOnLaunch"]]
    if not usable:
        advice = "Set use_internal_ips, or name" if there else "Name"
        raise UnavailableError(f"{zone} has no {'public ' * bool(there)}subnet to use. {advice} one in subnet_names.")
    best = min(usable, key=lambda one: (one["MapPublicIpOnLaunch"] == is_private, one["SubnetId"]))
    return {"id": best["SubnetId"], "vpc": best["VpcId"], "isPublic": best["MapPublicIpOnLaunch"]}


def vpc_ranges(region: str, vpc: str) -> list[str]:
    [found] = Api(region).call("ec2", "describe_vpcs", Filters=filters(vpc_id=vpc))["Vpcs"]
    blocks = found.get("CidrBlockAssociationSet", ())
    in_use = {one["CidrBlock"] for one in blocks if one["CidrBlockState"]["State"] == "associated"}
    return sorted({found["CidrBlock"], *in_use})


def security_group(region: str, vpc: str, name: str) -> str:
    found = Api(region).call("ec2", "describe_security_groups", Filters=filters(vpc_id=vpc, group_name=name))
    if not found["SecurityGroups"]:
        raise UnavailableError(f"{vpc} in {region} has no security group {name}. Make it, or leave the setting out.")
    return str(found["SecurityGroups"][0]["GroupId"])


def role_of(region: str, profile: str) -> str:
    found = Api(region).call("iam", "get_instance_profile", InstanceProfileName=profile, absent=["NoSuchEntity"])
    if not found.get("InstanceProfile", {}).get("Roles"):
        raise SkyiacError(f"There is no instance profile {profile} with a role. Check config.aws.remote_identity.")
    return str(found["InstanceProfile"]["Roles"][0]["Arn"])


def efa_interfaces(region: str, instance_type: str) -> int:
    [found] = Api(region).call("ec2", "describe_instance_types", InstanceTypes=[instance_type])["InstanceTypes"]
    network = found.get("NetworkInfo", {})
    return int(network.get("EfaInfo", {}).get("MaximumEfaInterfaces", 1)) if network.get("EfaSupported") else 0


def zone_names(region: str, zone: str) -> list[str]:
    """Its name in this account, and its id."""
    listed = Api(region).call("ec2", "describe_availability_zones")["AvailabilityZones"]
    return next((both for one in listed if zone in (both := [one["ZoneName"], one["ZoneId"]])), [zone, zone])
