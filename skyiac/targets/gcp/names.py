"""What things are called on GCP."""

ACCOUNT = "gcp:serviceaccount/account:Account"
BUCKET = "gcp:storage/bucket:Bucket"
BUCKET_MEMBER = "gcp:storage/bucketIAMMember:BucketIAMMember"
DISK = "gcp:compute/disk:Disk"
FIREWALL = "gcp:compute/firewall:Firewall"
INSTANCE = "gcp:compute/instance:Instance"
INSTANCE_MEMBER = "gcp:compute/instanceIAMMember:InstanceIAMMember"
PLACEMENT_POLICY = "gcp:compute/resourcePolicy:ResourcePolicy"
PROJECT_MEMBER = "gcp:projects/iAMMember:IAMMember"
TPU = "gcp:tpu/v2Vm:V2Vm"

TPU_MACHINE = "TPU-VM"
"""What the catalog has for a TPU's machine type."""


def email_of(account_id: str, project: str) -> str:
    """A project such as example.com:work gives work.example.com."""
    return f"{account_id}@{'.'.join(reversed(project.split(':')))}.iam.gserviceaccount.com"
