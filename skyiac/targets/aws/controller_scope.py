"""What the role of a stack's controller may do."""

from urllib.parse import urlsplit

from skyiac.names import first_few
from skyiac.record import Record
from skyiac.targets.api.identity import StatePart
from skyiac.targets.aws import grants, policies
from skyiac.targets.aws.policies import Statement, allow
from skyiac.targets.vm.names import OWNER, label

_READ_IAM = "GetInstanceProfile GetRole GetRolePolicy ListAttachedRolePolicies ListInstanceProfileTags ListRolePolicies"
_READ_A_BUCKET = "GetBucket* Get*Configuration ListBucket ListTagsForResource"


class ControllerScope(Record):
    """What a stack's tasks and their fallbacks name. It is stored in the controller's blueprint."""

    regions: tuple[str, ...] = ()
    instance_types: tuple[str, ...] = ()
    has_spot: bool = False
    images: tuple[str, ...] = ()
    reservations: tuple[str, ...] = ()
    has_users_groups: bool = False
    users_profiles: tuple[str, ...] = ()
    users_roles: tuple[str, ...] = ()
    users_volumes: tuple[str, ...] = ()
    earlier_roles: tuple[str, ...] = ()
    earlier_buckets: tuple[str, ...] = ()
    """Of tasks that had them before there was a controller, and so without the stack's prefix."""
    data_buckets: tuple[str, ...] = ()
    kept_volumes: tuple[str, ...] = ()
    uploads: tuple[str, ...] = ()
    """The buckets and prefixes that are filled before a task starts."""
    state: StatePart = StatePart.model_construct()

    @property
    def summary(self) -> str:
        passed = f", or as your {first_few(self.users_profiles)}" * bool(self.users_profiles)
        state = "; use the stack's part of the state" * (self.state.store == "s3")
        return f"run and delete this stack's machines, with roles within its boundary{passed}{state}"


class PolicyBuilder:
    def __init__(self, scope: ControllerScope, owner: str, arn: str, account: str) -> None:
        self._scope, self._owner, self._arn = scope, owner, arn
        self._boundary, self._iam = policies.boundary_arn(arn, account, owner), f"{arn}:iam::{account}:"
        self._is_ours = {f"aws:ResourceTag/{OWNER}": label(owner)}
        self._becomes_ours = {f"aws:RequestTag/{OWNER}": label(owner)}

    def statements(self, own_role: str, own_bucket: str) -> list[Statement]:
        """The engine refreshes all that the stack has, so the controller reads its own things too."""
        return [
            *self._launches(),
            *self._machines(),
            *self._roles(own_role),
            *self._buckets(own_bucket),
            *self._state(),
        ]

    def _ec2(self, kinds: str) -> list[str]:
        return [f"{self._arn}:ec2:*:*:{kind}/*" for kind in kinds.split()]

    def _launches(self) -> list[Statement]:
        """EC2 asks for each resource that a launch involves. A snapshot or a private image may be anyone's disk."""
        scope, arn = self._scope, self._arn
        reviewed = {"aws:RequestedRegion": scope.regions, "ec2:InstanceType": scope.instance_types}
        # A group of the user's is known by its name, which no condition can test.
        free = self._ec2("network-interface spot-instances-request subnet" + " security-group" * scope.has_users_groups)
        free += [f"{arn}:ec2:*::image/{one}" for one in scope.images]
        free += [f"{arn}:ec2:*:*:capacity-reservation/{one}" for one in scope.reservations]
        spot = [f"{self._iam}role/aws-service-role/spot.amazonaws.com/*"] * scope.has_spot
        return [
            *allow("ec2", "RunInstances", self._ec2("instance"), StringEquals=self._becomes_ours | reviewed),
            *allow("ec2", "RunInstances", self._ec2("volume"), StringEquals=self._becomes_ours),
            *allow("ec2", "RunInstances", [f"{arn}:ec2:*::image/*"], Bool={"ec2:Public": "true"}),
            *allow("ec2", "RunInstances", free),
            *allow("iam", "CreateServiceLinkedRole", spot),
            # The provider cancels a spot machine's request before it deletes the machine, and gives that no tag.
            *allow("ec2", "CancelSpotInstanceRequests", self._ec2("spot-instances-request") * scope.has_spot),
            *allow("ssm", "GetParameter", [f"{arn}:ssm:*::parameter/aws/service/*"]),
        ]

    def _machines(self) -> list[Statement]:
        scope, ours, parts = self._scope, self._is_ours, "key-pair launch-template placement-group security-group"
        making = "CreateLaunchTemplate CreatePlacementGroup CreateSecurityGroup CreateVolume ImportKeyPair"
        using = (
            "AuthorizeSecurityGroupEgress AuthorizeSecurityGroupIngress CreateTags DeleteKeyPair "
            "DeleteLaunchTemplate DeletePlacementGroup DeleteSecurityGroup DeleteTags RevokeSecurityGroupEgress "
            "RevokeSecurityGroupIngress RunInstances"
        )
        on_nodes = "AttachVolume CreateTags DeleteTags StartInstances TerminateInstances"
        spared = {"StringNotEquals": {"aws:ResourceTag/Name": scope.kept_volumes}} if scope.kept_volumes else {}
        # It would show the user data of any instance.
        [prying] = allow("ec2", "DescribeInstanceAttribute", ["*"], StringNotEquals=ours)
        return [
            *allow("ec2", "Describe*", ["*"]),
            prying | {"Effect": "Deny"},
            *allow("ec2", making, self._ec2(f"{parts} volume"), StringEquals=self._becomes_ours),
            *allow("ec2", "AuthorizeSecurityGroup* CreateSecurityGroup", self._ec2("security-group-rule vpc")),
            *allow(
                "ec2",
                "CreateTags",
                ["*"],
                StringEquals=self._becomes_ours | {"ec2:CreateAction": [*making.split(), "RunInstances"]},
            ),
            *allow("ec2", using, self._ec2(parts), StringEquals=ours),
            *allow("ec2", on_nodes, self._ec2("instance"), StringEquals=ours),
            *allow("ec2", "AttachVolume", self._ec2("volume"), StringEquals=ours),
            *allow("ec2", "AttachVolume", (f"{self._arn}:ec2:*:*:volume/{one}" for one in scope.users_volumes)),
            *allow("ec2", "DeleteVolume", self._ec2("volume"), StringEquals=ours, **spared),
        ]

    def _roles(self, own: str) -> list[Statement]:
        """Passing a role cannot be made to depend on its boundary. So it goes by names that no other role has."""
        scope, iam = self._scope, self._iam
        names = [f"{policies.role_prefix(self._owner)}*", *scope.earlier_roles]
        roles, profiles = ([f"{iam}{kind}/{name}" for name in names] for kind in ("role", "instance-profile"))
        others = [f"{iam}role/{own}", f"{iam}instance-profile/{own}"]
        others += [f"{iam}instance-profile/{path}{name}" for name in scope.users_profiles for path in ("", "*/")]
        harmless = (
            "AddRoleToInstanceProfile CreateInstanceProfile DeleteInstanceProfile DeleteRole DeleteRolePolicy "
            "ListInstanceProfilesForRole RemoveRoleFromInstanceProfile TagInstanceProfile TagRole "
            "UntagInstanceProfile UntagRole"
        )
        bounded, to_ec2 = {"iam:PermissionsBoundary": self._boundary}, {"iam:PassedToService": "ec2.amazonaws.com"}
        return [
            *allow("iam", "CreateRole PutRolePermissionsBoundary PutRolePolicy", roles, StringEquals=bounded),
            *allow("iam", "PassRole", [*roles, *scope.users_roles], StringEquals=to_ec2),
            *allow("iam", f"{harmless} {_READ_IAM}", [*roles, *profiles]),
            *allow("iam", f"GetPolicy GetPolicyVersion {_READ_IAM}", [*others, self._boundary]),
        ]

    def _buckets(self, own: str) -> list[Statement]:
        scope, s3 = self._scope, f"{self._arn}:s3:::"
        of_tasks = [f"{s3}{policies.bucket_prefix(self._owner)}*"]
        of_tasks += [f"{s3}{name}{end}" for name in scope.earlier_buckets for end in ("", "/*")]
        managing = (
            "CreateBucket DeleteBucket DeleteObject DeleteObjectVersion GetObject ListBucketVersions "
            "PutBucketTagging TagResource UntagResource"
        )
        managing += " DeleteBucketPolicy PutBucketPolicy" * bool(scope.users_profiles)
        return [
            *allow("s3", f"{managing} {_READ_A_BUCKET}", of_tasks),
            *allow("s3", _READ_A_BUCKET, (s3 + name for name in (own, *scope.data_buckets))),
            *allow("s3", "GetObject", [f"{s3}{own}/*"]),
            *grants.statements(self._arn, dict.fromkeys(scope.uploads, True)),
        ]

    def _state(self) -> list[Statement]:
        state, found = self._scope.state, list[Statement]()
        if state.store == "s3":
            bucket = f"{self._arn}:s3:::{state.bucket}"
            # Without leave to list, S3 answers that a missing object is forbidden.
            found += allow("s3", "ListBucket", [bucket])
            found += allow("s3", "GetObject", (f"{bucket}/{key}" for key in state.read))
            found += allow("s3", "DeleteObject GetObject PutObject", (f"{bucket}/{key}" for key in state.written))
            found += self._key(state.bucket_key, "Decrypt GenerateDataKey") if state.bucket_key else []
        if (url := urlsplit(state.seal_url or "")).scheme == "awskms":
            found += self._key(f"{url.netloc}{url.path}".lstrip("/"), "Decrypt Encrypt")
        return found

    def _key(self, name: str, actions: str) -> list[Statement]:
        """By its id, its alias, or the ARN of either."""
        keys = f"{self._arn}:kms:*:*:key/"
        if (own := name.rpartition(":")[2]).startswith("alias/"):
            return allow("kms", actions, [f"{keys}*"], **{"ForAnyValue:StringEquals": {"kms:ResourceAliases": own}})
        return allow("kms", actions, [name if name.startswith("arn:") else keys + name])
