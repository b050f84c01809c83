"""The summary of one workdir or file mount, which plans show and approvals store."""

from skyiac.record import Record


class Upload(Record):
    source: str
    destination: str
    files: int
    bytes: int
    ignore_files: tuple[str, ...] = ()
    outside_project: bool = False
    to_bucket: bool = False
    """True if the upload goes to the bucket that the task mounts at this destination."""
