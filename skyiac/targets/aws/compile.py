"""A task on EC2: its instances, and the key, group, role and bucket that they need."""

import json
import re
from pathlib import Path
from string import ascii_lowercase
from typing import Any

from skyiac.graph import Resource, ref
from skyiac.names import counted, digest
from skyiac.targets.api.placement import Placement
from skyiac.targets.aws import disks, log_access, names, policies
from skyiac.targets.aws.controller_scope import ControllerScope, PolicyBuilder
from skyiac.targets.aws.grants import statements
from skyiac.targets.aws.policies import document
from skyiac.targets.vm import parts
from skyiac.targets.vm.cloud import Compiled, Watchdog
from skyiac.targets.vm.finder import LookupCache
from skyiac.targets.vm.names import CLUSTER, KEY, NOT_LOOKED_UP
from skyiac.targets.vm.order import ANYWHERE, InstanceRequest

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


def compile_task(order: InstanceRequest, placement: Placement, find: LookupCache) -> Compiled:
    return _Compiler(order, placement, find).run()


class _Compiler:
    def __init__(self, order: InstanceRequest, placement: Placement, find: LookupCache) -> None:
        self._order, self._placement, self._find = order, placement, find
        self._region, self._settings = placement.region or "", order.settings
        self._account = self._find("account", otherwise=NOT_LOOKED_UP)
        self._name = self._role = order.name(self._region)
        self._bucket = f"skyiac-{digest([order.cluster, self._region])[:24]}"
        if order.is_bounded and not order.earlier_bucket:
            self._role = policies.role_prefix(order.owner) + self._name.removeprefix("sky-")
            self._bucket = policies.bucket_prefix(order.owner) + self._bucket.removeprefix("skyiac-")
        self._arn = policies.partition_of(self._region)
        self._resources: list[Resource] = []
        self._notes: dict[str, str] = {}

    def run(self) -> Compiled:
        order, settings = self._order, self._settings
        facts: dict[str, Any] = {"account": self._account, "bucket": self._bucket}
        facts["whyNoStop"] = why_no_stop(self._placement) or ""
        ids = {disk.name: ref((names.VOLUME, disk.resource_name)) if disk.is_own else disk.id for disk in order.disks}
        devices = {name: f"/dev/sd{letter}" for name, letter in zip(ids, ascii_lowercase[5:], strict=False)}
        facts |= parts.disks(order, {name: {"id": ids[name], "device": devices[name]} for name in ids})
        self._resources.append(parts.access(order, self._placement, user=settings.get("ssh_user", "ubuntu"), **facts))
        vpcs = [*filter(None, [settings.get("vpc_name")]), *settings.get("vpc_names", ())]
        subnet = self._find(
            "subnet",
            *(self._region, self._placement.zone, vpcs, settings.get("subnet_names", []), order.is_private),
            otherwise={"id": NOT_LOOKED_UP, "vpc": NOT_LOOKED_UP, "isPublic": True},
        )
        image = self._image()
        self._add(names.KEY_PAIR, {"keyName": self._name, "publicKey": ref(KEY)})
        group = self._security_group(subnet["vpc"], order.name(self._region, subnet["vpc"]))
        common = {"ami": image, "keyName": self._name, "iamInstanceProfile": self._identity()}
        common |= self._network(subnet, group) | self._machine()
        needs = tuple(resource.key for resource in self._resources)
        groups = [one.inputs["name"] for one in self._resources if one.type == names.SECURITY_GROUP] or [group]
        for rank in range(order.machines):
            made_of = [image, subnet["id"], groups, order.reservation, settings.get("post_provision_runcmd"), *ids]
            tags = parts.node_tags(order, self._placement, rank, *made_of) | {"Name": f"{order.cluster}-{rank}"}
            node = Resource(
                type=names.INSTANCE,
                name=f"{order.task}-{rank}",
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
        tags = {} if kind in _WITHOUT_TAGS else {"tags": self._order.tags}
        resource = Resource(
            type=kind,
            name=self._order.task + suffix,
            inputs=inputs | tags,
            provider=self._provider(),
            after=tuple(one.key for one in (self._resources[0], *after)),
            updatable=(*updatable, *tags),
        )
        self._resources.append(resource)
        return resource

    def _image(self) -> str:
        order, placement = self._order, self._placement
        if wanted := order.image_in(self._region):
            note = "your own"
        elif parts.takes_the_gpu_image(placement):
            wanted, note = _WITH_NVIDIA.format(order.arch), parts.default_image_note(placement)
        elif any(name.startswith(("Inferentia", "Trainium")) for name in placement.gpus):
            wanted, note = _WITH_NEURON, "Ubuntu 24.04 with Neuron"
        else:
            wanted, note = _UBUNTU.format(order.arch.replace("x86_64", "amd64")), parts.default_image_note(placement)
        unknown = {"id": NOT_LOOKED_UP if wanted.startswith("/") else wanted, "gigabytes": 0, "arch": order.arch}
        image = self._find("image", self._region, wanted, otherwise=unknown)
        self._notes["image"] = parts.checked_image(image, order, note)
        return str(image["id"])

    def _security_group(self, vpc: str, name: str) -> Any:
        if own := self._settings.get("security_group_name"):
            self._notes["open"] = f"whatever your security group {own} allows"
            return self._find("security_group", self._region, vpc, own, otherwise=NOT_LOOKED_UP)
        sources: dict[str, list[str]] = {}
        for one in self._order.open_ports:
            sources |= {port: [*sources.get(port, ()), *one.sources] for port in one.ports}
        if self._order.peers:
            # Each task's group comes and goes with its own turn, and EC2 deletes no group that another's rule names.
            ranges = self._find("vpc_ranges", self._region, vpc, otherwise=[NOT_LOOKED_UP])
            sources |= {port: [*sources.get(port, ()), *ranges] for port in self._order.ports}
            self._notes["peers"] = "all machines in its VPC reach its ports, so that the stack's other tasks can"
        ingress: list[dict[str, Any]] = [
            {"protocol": "tcp", "fromPort": int(ends[0]), "toPort": int(ends[-1]), "cidrBlocks": blocks}
            for ends, blocks in ((port.split("-"), list(dict.fromkeys(some))) for port, some in sources.items())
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
        """Nodes may add to their own bucket, use the task's, and terminate one another. Nothing else."""
        order = self._order
        bucket = self._add(names.BUCKET, {"bucket": self._bucket, "forceDestroy": True})
        write = {"Effect": "Allow", "Action": "s3:PutObject", "Resource": f"{self._arn}:s3:::{self._bucket}/*"}
        if order.identity:
            role_arn = self._find("role_of", self._region, order.identity, otherwise=NOT_LOOKED_UP)
            inputs = {"bucket": self._bucket, "policy": document(write | {"Principal": {"AWS": role_arn}})}
            self._add(names.BUCKET_POLICY, inputs, bucket, updatable=("policy",))
            self._notes["runs as"] = f"your instance profile {order.identity}" + parts.must_reach(order)
            return order.identity
        end = {
            "Effect": "Allow",
            "Action": "ec2:TerminateInstances",
            "Resource": f"{self._arn}:ec2:{self._region}:*:instance/*",
            "Condition": {"StringEquals": {f"aws:ResourceTag/{CLUSTER}": order.cluster}},
        }
        trust = {"Effect": "Allow", "Action": "sts:AssumeRole", "Principal": {"Service": "ec2.amazonaws.com"}}
        limit = policies.boundary_arn(self._arn, self._account, order.owner)
        bounded = {"permissionsBoundary": limit} if order.is_bounded else {}
        inputs = {"name": self._role, "assumeRolePolicy": document(trust), **bounded}
        role = self._add(names.ROLE, inputs, updatable=tuple(bounded))
        self._add(names.ROLE_POLICY, {"name": "skyiac", "role": self._role, "policy": document(write, end)}, role)
        if order.grants:
            inputs = {"name": "buckets", "role": self._role, "policy": document(*statements(self._arn, order.grants))}
            self._add(names.ROLE_POLICY, inputs, role, suffix="/buckets", updatable=("policy",))
        if order.log_store is not None:
            self._resources.append(log_access.policy(order, role, self._arn, self._region))
        if order.scope is not None:
            self._empower(role, ControllerScope.model_validate(order.scope))
        self._add(names.INSTANCE_PROFILE, {"name": self._role, "role": self._role}, role)
        return self._role

    def _empower(self, role: Resource, scope: ControllerScope) -> None:
        rights = PolicyBuilder(scope, self._order.owner, self._arn, self._account).statements(self._role, self._bucket)
        inputs = {"name": "controller", "role": self._role, "policy": document(*rights)}
        self._add(names.ROLE_POLICY, inputs, role, suffix="/controller", updatable=("policy",))
        self._notes["may"] = scope.summary

    def _network(self, subnet: dict[str, Any], group: Any) -> dict[str, Any]:
        order, is_public = self._order, not self._order.is_private
        # Said only where it must be: a stopped instance has no address, which the provider takes for a change.
        plain: dict[str, Any] = {} if subnet["isPublic"] == is_public else {"associatePublicIpAddress": is_public}
        plain |= {"subnetId": subnet["id"], "vpcSecurityGroupIds": [group]}
        if not order.fast_network:
            return plain
        together = {}
        # Even for one node, which could not join or leave it later. A reservation has a place of its own.
        if not order.reservation and not (self._placement.instance_type or "").startswith(("t2", "t3", "t4")):
            name = order.name(self._placement.zone)
            self._add(names.PLACEMENT_GROUP, {"name": name, "strategy": "cluster"})
            together["placementGroup"] = name
        most = self._find("efa_interfaces", self._region, self._placement.instance_type, otherwise=None)
        if not most:
            self._notes["network"] = "EFA, if the machine has it" if most is None else "this machine has no EFA"
            return plain | together
        # EC2 gives no public address to an instance with several interfaces.
        count = 1 if is_public else most
        more = f" of {most}; use_internal_ips gives all" if count < most else ""
        self._notes["network"] = counted(count, "EFA interface") + more + ", in a placement group" * bool(together)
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
        name = order.name(subnet["id"], count, is_public, self._settings.get("security_group_name"))
        groups = (one for one in self._resources if one.type == names.SECURITY_GROUP)
        template = self._add(names.LAUNCH_TEMPLATE, {"name": name, "networkInterfaces": interfaces}, *groups)
        return together | {"launchTemplate": {"id": ref(template.key), "version": "1"}}

    def _machine(self) -> dict[str, Any]:
        order, placement = self._order, self._placement
        disk = disks.settings(order.disk_gb, order.disk_tier)
        self._notes["disk"] = f"{order.disk_gb} GB {disk['volumeType']}, encrypted"
        inputs: dict[str, Any] = {
            "instanceType": placement.instance_type,
            # Two hops let a job's own containers use the role.
            "metadataOptions": {"httpEndpoint": "enabled", "httpTokens": "required", "httpPutResponseHopLimit": 2},
            "rootBlockDevice": {**disk, "volumeSize": order.disk_gb, "encrypted": True, "deleteOnTermination": True},
            # These go with the launch itself, as `enforce_tags` asks. The root device's own would come after it.
            "volumeTags": order.tags,
            "userData": self._user_data(),
        }
        if placement.spot:  # a persistent request would launch again after `destroy`
            spot = {"spotInstanceType": "one-time", "instanceInterruptionBehavior": "terminate"}
            inputs["instanceMarketOptions"] = {"marketType": "spot", "spotOptions": spot}
        if order.reservation:
            self._notes["reserved"] = order.reservation
            target = {"capacityReservationTarget": {"capacityReservationId": order.reservation}}
            inputs["capacityReservationSpecification"] = target
            inputs |= {"instanceMarketOptions": {"marketType": "capacity-block"}} if order.is_prepaid_block else {}
        return inputs

    def _user_data(self) -> str:
        facts = {"bucket": self._bucket, "region": self._region, "spot": self._placement.spot}
        script = parts.boot_script(self._order, WATCHDOG, can_stop=not why_no_stop(self._placement), **facts)
        commands = self._settings.get("post_provision_runcmd")
        lines = ["#cloud-config", *([f"runcmd: {_as_yaml(commands)}"] if commands else []), "write_files:"]
        lines += ["- path: /var/lib/cloud/scripts/per-boot/skyiac", "  permissions: '0700'", "  content: |"]
        return "\n".join([*lines, *(f"   {line}" for line in script.splitlines())]) + "\n"


def _as_yaml(value: object) -> str:
    """JSON, in ASCII. Its own escape for a character beyond U+FFFF is a pair, which YAML does not join."""
    escaped = json.dumps(value, ensure_ascii=False)
    return re.sub(r"[^ -~]", lambda match: f"\\U{ord(match[0]):08x}", escaped)
