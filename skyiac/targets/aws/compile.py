"""Compiles a task for EC2: its instances, and the key pair, security group, role and bucket that they need."""

import json
import re
from pathlib import Path
from string import ascii_lowercase
from typing import Any

from skyiac.graph import Resource, ref
from skyiac.names import counted, digest
from skyiac.targets.api.placement import Placement
from skyiac.targets.aws import iam, names
from skyiac.targets.aws.controller_iam import ControllerScope, PolicyBuilder
from skyiac.targets.aws.iam import document
from skyiac.targets.aws.storage import volume_settings
from skyiac.targets.vm.cloud import Compiled, LookupCache, Watchdog
from skyiac.targets.vm.compile import (
    access,
    boot_script,
    checked_image,
    default_image_note,
    disk_inputs,
    must_reach,
    node_tags,
    takes_the_gpu_image,
)
from skyiac.targets.vm.names import CLUSTER, KEY, NOT_LOOKED_UP
from skyiac.targets.vm.request import ANYWHERE, InstanceRequest

_UBUNTU = "/aws/service/canonical/ubuntu/server/24.04/stable/current/{}/hvm/ebs-gp3/ami-id"
_WITH_NVIDIA = "/aws/service/deeplearning/ami/{}/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id"
_WITH_NEURON = "/aws/service/neuron/dlami/multi-framework/ubuntu-24.04/latest/image_id"
# The provider retries a lack of capacity too, by default for about an hour. These attempts take a second or two.
_LAUNCH_ATTEMPTS = "5"
_WITHOUT_TAGS = (names.ROLE_POLICY, names.BUCKET_POLICY, names.VOLUME_ATTACHMENT)
_ALL_TRAFFIC = {"protocol": "-1", "fromPort": 0, "toPort": 0}

WATCHDOG = Watchdog(Path(__file__).with_name("on_node") / "platform_api.py", is_compacted=True)


def why_no_stop(placement: Placement) -> str | None:
    return "spot machines on AWS cannot be stopped" if placement.spot else None


def compile_task(request: InstanceRequest, placement: Placement, lookup: LookupCache) -> Compiled:
    return _Compiler(request, placement, lookup).run()


class _Compiler:
    def __init__(self, request: InstanceRequest, placement: Placement, lookup: LookupCache) -> None:
        self._request, self._placement, self._lookup = request, placement, lookup
        self._region, self._settings = placement.region or "", request.settings
        self._account = self._lookup("account", otherwise=NOT_LOOKED_UP)
        self._name = self._role = request.name(self._region)
        self._bucket = f"skyiac-{digest([request.cluster, self._region])[:24]}"
        if request.has_boundary and not request.earlier_bucket:
            self._role = iam.role_prefix(request.owner) + self._name.removeprefix("sky-")
            self._bucket = iam.bucket_prefix(request.owner) + self._bucket.removeprefix("skyiac-")
        self._arn = iam.partition_of(self._region)
        self._resources: list[Resource] = []
        self._notes: dict[str, str] = {}

    def run(self) -> Compiled:
        request, settings = self._request, self._settings
        facts: dict[str, Any] = {"account": self._account, "bucket": self._bucket}
        facts["whyNoStop"] = why_no_stop(self._placement) or ""
        ids = {disk.name: ref((names.VOLUME, disk.resource_name)) if disk.is_own else disk.id for disk in request.disks}
        devices = {name: f"/dev/sd{letter}" for name, letter in zip(ids, ascii_lowercase[5:], strict=False)}
        facts |= disk_inputs(request, {name: {"id": ids[name], "device": devices[name]} for name in ids})
        self._resources.append(access(request, self._placement, user=settings.get("ssh_user", "ubuntu"), **facts))
        vpcs = [*filter(None, [settings.get("vpc_name")]), *settings.get("vpc_names", ())]
        subnet = self._lookup(
            "subnet",
            *(self._region, self._placement.zone, vpcs, settings.get("subnet_names", []), request.is_private),
            otherwise={"id": NOT_LOOKED_UP, "vpc": NOT_LOOKED_UP, "isPublic": True},
        )
        image = self._image()
        self._add(names.KEY_PAIR, {"keyName": self._name, "publicKey": ref(KEY)})
        group = self._security_group(subnet["vpc"], request.name(self._region, subnet["vpc"]))
        common = {"ami": image, "keyName": self._name, "iamInstanceProfile": self._identity()}
        common |= self._network(subnet, group) | self._machine()
        needs = tuple(resource.key for resource in self._resources)
        groups = [resource.inputs["name"] for resource in self._resources if resource.type == names.SECURITY_GROUP] or [
            group
        ]
        for rank in range(request.machines):
            made_of = [image, subnet["id"], groups, request.reservation, settings.get("post_provision_runcmd"), *ids]
            tags = node_tags(request, self._placement, rank, *made_of) | {"Name": f"{request.cluster}-{rank}"}
            node = Resource(
                type=names.INSTANCE,
                name=f"{request.task}-{rank}",
                inputs={**common, "tags": tags},
                provider=self._provider() | {"maxRetries": _LAUNCH_ATTEMPTS},
                after=needs,
                updatable=("tags",),
            )
            self._resources.append(node)
        for name in ids:  # a task with disks has one node, whose end detaches them once it has shut down cleanly
            inputs = {"deviceName": devices[name], "instanceId": ref(node.key), "volumeId": ids[name]}
            self._add(names.VOLUME_ATTACHMENT, inputs | {"skipDestroy": True}, node, suffix=f"-0/{name}")
        return Compiled(self._resources, self._notes)

    def _provider(self) -> dict[str, str]:
        return {"region": self._region, "allowedAccountIds": json.dumps([self._account])}

    def _add(
        self, kind: str, inputs: dict[str, Any], *after: Resource, suffix: str = "", updatable: tuple[str, ...] = ()
    ) -> Resource:
        tags = {} if kind in _WITHOUT_TAGS else {"tags": self._request.tags}
        resource = Resource(
            type=kind,
            name=self._request.task + suffix,
            inputs=inputs | tags,
            provider=self._provider(),
            after=tuple(resource.key for resource in (self._resources[0], *after)),
            updatable=(*updatable, *tags),
        )
        self._resources.append(resource)
        return resource

    def _image(self) -> str:
        request, placement = self._request, self._placement
        if wanted := request.image_in(self._region):
            note = "your own"
        elif takes_the_gpu_image(placement):
            wanted, note = _WITH_NVIDIA.format(request.arch), default_image_note(placement)
        elif any(name.startswith(("Inferentia", "Trainium")) for name in placement.gpus):
            wanted, note = _WITH_NEURON, "Ubuntu 24.04 with Neuron"
        else:
            wanted, note = _UBUNTU.format(request.arch.replace("x86_64", "amd64")), default_image_note(placement)
        unknown = {"id": NOT_LOOKED_UP if wanted.startswith("/") else wanted, "gigabytes": 0, "arch": request.arch}
        image = self._lookup("image", self._region, wanted, otherwise=unknown)
        self._notes["image"] = checked_image(image, request, note)
        return str(image["id"])

    def _security_group(self, vpc: str, name: str) -> Any:
        if own := self._settings.get("security_group_name"):
            self._notes["open"] = f"whatever your security group {own} allows"
            return self._lookup("security_group", self._region, vpc, own, otherwise=NOT_LOOKED_UP)
        sources: dict[str, list[str]] = {}
        for opened in self._request.open_ports:
            sources |= {port: [*sources.get(port, ()), *opened.sources] for port in opened.ports}
        if self._request.peers:
            # Each task's group comes and goes with its own turn, and EC2 deletes no group that another's rule names.
            ranges = self._lookup("vpc_ranges", self._region, vpc, otherwise=[NOT_LOOKED_UP])
            sources |= {port: [*sources.get(port, ()), *ranges] for port in self._request.ports}
            self._notes["peers"] = "all machines in its VPC reach its ports, so that the stack's other tasks can"
        ingress: list[dict[str, Any]] = [
            {"protocol": "tcp", "fromPort": int(ends[0]), "toPort": int(ends[-1]), "cidrBlocks": blocks}
            for ends, blocks in ((port.split("-"), list(dict.fromkeys(cidrs))) for port, cidrs in sources.items())
        ]
        inputs = {
            "name": name,
            "description": "The nodes of a skyiac task",
            "vpcId": vpc,
            "ingress": [*ingress, _ALL_TRAFFIC | {"self": True}],
            # The provider removes the default rule. EFA needs the group itself named, as it has no addresses.
            "egress": [_ALL_TRAFFIC | {"cidrBlocks": [ANYWHERE], "self": True}],
        }
        return ref(self._add(names.SECURITY_GROUP, inputs, updatable=("ingress",)).key)

    def _identity(self) -> str:
        """Lets nodes add to their own bucket, use the task's buckets and terminate one another, and nothing else."""
        request = self._request
        bucket = self._add(names.BUCKET, {"bucket": self._bucket, "forceDestroy": True})
        write = {"Effect": "Allow", "Action": "s3:PutObject", "Resource": f"{self._arn}:s3:::{self._bucket}/*"}
        if request.identity:
            role_arn = self._lookup("role_of", self._region, request.identity, otherwise=NOT_LOOKED_UP)
            inputs = {"bucket": self._bucket, "policy": document(write | {"Principal": {"AWS": role_arn}})}
            self._add(names.BUCKET_POLICY, inputs, bucket, updatable=("policy",))
            self._notes["runs as"] = f"your instance profile {request.identity}" + must_reach(request)
            return request.identity
        end = {
            "Effect": "Allow",
            "Action": "ec2:TerminateInstances",
            "Resource": f"{self._arn}:ec2:{self._region}:*:instance/*",
            "Condition": {"StringEquals": {f"aws:ResourceTag/{CLUSTER}": request.cluster}},
        }
        trust = {"Effect": "Allow", "Action": "sts:AssumeRole", "Principal": {"Service": "ec2.amazonaws.com"}}
        limit = iam.boundary_arn(self._arn, self._account, request.owner)
        with_boundary = {"permissionsBoundary": limit} if request.has_boundary else {}
        inputs = {"name": self._role, "assumeRolePolicy": document(trust), **with_boundary}
        role = self._add(names.ROLE, inputs, updatable=tuple(with_boundary))
        self._add(names.ROLE_POLICY, {"name": "skyiac", "role": self._role, "policy": document(write, end)}, role)
        if request.grants:
            inputs = {
                "name": "buckets",
                "role": self._role,
                "policy": document(*iam.bucket_statements(self._arn, request.grants)),
            }
            self._add(names.ROLE_POLICY, inputs, role, suffix="/buckets", updatable=("policy",))
        if request.log_store is not None:
            self._resources.append(iam.log_policy(request, role, self._arn, self._region))
        if request.scope is not None:
            self._add_controller_policy(role, ControllerScope.model_validate(request.scope))
        self._add(names.INSTANCE_PROFILE, {"name": self._role, "role": self._role}, role)
        return self._role

    def _add_controller_policy(self, role: Resource, scope: ControllerScope) -> None:
        statements = PolicyBuilder(scope, self._request.owner, self._arn, self._account).statements(
            self._role, self._bucket
        )
        inputs = {"name": "controller", "role": self._role, "policy": document(*statements)}
        self._add(names.ROLE_POLICY, inputs, role, suffix="/controller", updatable=("policy",))
        self._notes["may"] = scope.summary

    def _network(self, subnet: dict[str, Any], group: Any) -> dict[str, Any]:
        request, is_public = self._request, not self._request.is_private
        # This is set only if it must be, since the provider takes a stopped instance's missing address for a change.
        plain: dict[str, Any] = {} if subnet["isPublic"] == is_public else {"associatePublicIpAddress": is_public}
        plain |= {"subnetId": subnet["id"], "vpcSecurityGroupIds": [group]}
        if not request.fast_network:
            return plain
        together = {}
        # A single node gets a group too, since it could not join one later. A reservation has its own placement.
        if not request.reservation and not (self._placement.instance_type or "").startswith(("t2", "t3", "t4")):
            name = request.name(self._placement.zone)
            self._add(names.PLACEMENT_GROUP, {"name": name, "strategy": "cluster"})
            together["placementGroup"] = name
        most = self._lookup("efa_interfaces", self._region, self._placement.instance_type, otherwise=None)
        if not most:
            self._notes["network"] = "EFA, if the machine has it" if most is None else "this machine has no EFA"
            return plain | together
        # EC2 gives no public address to an instance with several interfaces.
        count = 1 if is_public else most
        more = f" of {most}; use_internal_ips gives all" if count < most else ""
        self._notes["network"] = counted(count, "EFA interface") + more + (", in a placement group" if together else "")
        interfaces = [
            {
                "networkCardIndex": card,
                "deviceIndex": min(card, 1),
                "interfaceType": "efa-only" if card else "efa",
                "subnetId": subnet["id"],
                "securityGroups": [group],
                "deleteOnTermination": "true",
                **({"associatePublicIpAddress": json.dumps(is_public)} if count == 1 else {}),
            }
            for card in range(count)
        ]
        name = request.name(subnet["id"], count, is_public, self._settings.get("security_group_name"))
        groups = (resource for resource in self._resources if resource.type == names.SECURITY_GROUP)
        template = self._add(names.LAUNCH_TEMPLATE, {"name": name, "networkInterfaces": interfaces}, *groups)
        return together | {"launchTemplate": {"id": ref(template.key), "version": "1"}}

    def _machine(self) -> dict[str, Any]:
        request, placement = self._request, self._placement
        disk = volume_settings(request.disk_gb, request.disk_tier)
        self._notes["disk"] = f"{request.disk_gb} GB {disk['volumeType']}, encrypted"
        inputs: dict[str, Any] = {
            "instanceType": placement.instance_type,
            # Two hops let a job's own containers use the role.
            "metadataOptions": {"httpEndpoint": "enabled", "httpTokens": "required", "httpPutResponseHopLimit": 2},
            "rootBlockDevice": {**disk, "volumeSize": request.disk_gb, "encrypted": True, "deleteOnTermination": True},
            # These go with the launch itself, as `enforce_tags` asks. The root device's own would come after it.
            "volumeTags": request.tags,
            "userData": self._user_data(),
        }
        if placement.spot:  # a persistent request would launch again after `destroy`
            spot = {"spotInstanceType": "one-time", "instanceInterruptionBehavior": "terminate"}
            inputs["instanceMarketOptions"] = {"marketType": "spot", "spotOptions": spot}
        if request.reservation:
            self._notes["reserved"] = request.reservation
            target = {"capacityReservationTarget": {"capacityReservationId": request.reservation}}
            inputs["capacityReservationSpecification"] = target
            inputs |= {"instanceMarketOptions": {"marketType": "capacity-block"}} if request.is_prepaid_block else {}
        return inputs

    def _user_data(self) -> str:
        facts = {"bucket": self._bucket, "region": self._region, "spot": self._placement.spot}
        script = boot_script(self._request, WATCHDOG, can_stop=not why_no_stop(self._placement), **facts)
        commands = self._settings.get("post_provision_runcmd")
        lines = ["#cloud-config", *([f"runcmd: {_as_yaml(commands)}"] if commands else []), "write_files:"]
        lines += ["- path: /var/lib/cloud/scripts/per-boot/skyiac", "  permissions: '0700'", "  content: |"]
        return "\n".join([*lines, *(f"   {line}" for line in script.splitlines())]) + "\n"


def _as_yaml(value: object) -> str:
    """Writes JSON in ASCII with YAML's escapes. JSON's own would be surrogate pairs, which YAML does not join."""
    escaped = json.dumps(value, ensure_ascii=False)
    return re.sub(r"[^ -~]", lambda match: f"\\U{ord(match[0]):08x}", escaped)
