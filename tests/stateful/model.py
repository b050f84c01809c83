"""What must be true after the steps so far. The model imports nothing from skyiac, and reads none of its records."""

from dataclasses import dataclass, field
from pathlib import Path

SECRET = "marker-secret-5f2b9c"
UPLOAD = "marker-upload"
"""Every file that the user writes for the workdir holds this text."""


def is_output(content):
    """Each write of a job has content of its own, in this form."""
    return bool(content) and content.startswith("output-")


@dataclass(frozen=True)
class Settings:
    """The parts of the task file that the user edits."""

    rate: str
    has_artifacts: bool
    python: str
    """A node is replaced when its Python changes."""


@dataclass(eq=False)
class Node:
    """One life of a node. A replaced node is another one, though it has the same name."""

    task: str
    mark: str | None = None
    """The content of a file that the test has put on the node, to tell it from its successor."""
    python: str | None = None
    state: str = "up"
    """`up` or `stopped`; `removed` by skyiac, which must save its output; or `discarded` by the user."""
    jobs: list["Job"] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)
    """The workdir, as a job last saw or wrote it."""


@dataclass(eq=False)
class Job:
    id: int
    task_id: str
    """A job that resumes a failed or cancelled job has the same value."""
    submitted_at: float
    command: str
    """`up`, `exec`, or `pipeline` for a step of one."""
    node: Node
    files: dict[str, str]
    """The uploads that the job was approved or submitted with."""
    settings: Settings | None
    has_secret: bool
    state: str = "active"
    """`active` until it has `succeeded` or `failed` by its own account, or the user has `cancelled` it."""
    pid: int | None = None
    """None until the job has begun."""
    first_saw: dict[str, str] = field(default_factory=dict)
    peers: list["Job"] = field(default_factory=list)
    """The jobs with the same sources that were active at the same time. Only those may run beside it."""
    writes: list[tuple[str, str]] = field(default_factory=list)
    """Each path that the job has written, with the content, in order."""
    has_unread_log: bool = False
    """The job was submitted behind another job, and no command has shown its log since."""
    is_forgotten: bool = False
    """The state was restored from a backup that is older than the job."""

    def __str__(self):
        return f"job {self.id} of {self.node.task}"

    @property
    def sources(self):
        """The job's files without the copies of a job's output, which the node may have already."""
        return {path: content for path, content in self.files.items() if not is_output(content)}

    @property
    def artifacts(self):
        if self.command != "up" or not self.settings.has_artifacts or self.state == "active":
            return {}
        return {path: content for path, content in self.writes if path.startswith("results/")}

    @property
    def exit_code(self):
        """The exit code of a command that has followed the job to its end."""
        return {"succeeded": 0, "failed": 100, "cancelled": 103}.get(self.state)

    def may_have_saved(self, path):
        """Nothing on a node tells apart the files of two jobs that write to one folder at the same time."""
        return {self.artifacts.get(path), *written_by(self.peers, path)}

    def may_see(self, path):
        """The contents that an uploaded file may have when the job looks at it."""
        approved = self.files[path]
        if self.pid is not None:
            return {dict(self.writes).get(path, self.first_saw[path]), *written_by(self.peers, path)}
        # A peer that has finished with another version of the file was one that this job had to wait for.
        peers = [job for job in self.peers if job.state in ("active", "cancelled") or job.files.get(path) == approved]
        beside, left = written_by(peers, path), self.node.files.get(path)
        if self.command != "exec" or not is_output(left):
            return {approved, *beside}
        # `exec` leaves a file that a job has changed, unless the user has edited it too.
        previous = self.node.jobs[self.node.jobs.index(self) - 1]
        if previous.pid is None or peers:  # the model cannot tell which sync came last
            return {approved, left, *beside}
        return {left} if previous.files.get(path) == approved else {approved}


def written_by(jobs, path):
    return {content for job in jobs for written, content in job.writes if written == path}


@dataclass
class Output:
    """Bytes on a node that neither a job has overwritten nor the user discarded."""

    node: Node
    path: str
    last_in_place: int
    """How many commands had run when the bytes were last found where they were written."""


@dataclass
class Backup:
    folder: Path
    node: Node | None
    latest: list[Job | None]
    active: list[Job]
    job_count: int
    foreign: bytes | None


@dataclass
class Model:
    settings: Settings
    folder: dict[str, str] = field(default_factory=dict)
    """Every file that the user has written, by its path in the user's folder."""
    earlier: dict[str, str] = field(default_factory=dict)
    """What an edited file held before, for an undo."""
    node: Node | None = None
    """The node of the stack `train`."""
    jobs: list[Job] = field(default_factory=list)
    latest: list[Job | None] = field(default_factory=lambda: [None])
    """The last job of `up train`. After a restore it is the backup's or the node's, whichever skyiac goes by."""
    outputs: dict[str, Output] = field(default_factory=dict)
    backup: Backup | None = None
    foreign: bytes | None = None
    """The checkpoint of the user's own Pulumi stack."""
    is_project: bool = False
    is_just_restored: bool = False
    """No `up` has had the chance to learn of the jobs that the restored state lacks."""
    is_outcome_unknown: bool = False
    """A restored state has the latest job as active, and the node may no longer know how it ended."""
    is_node_unknown: bool = False
    """A restored state is wrong about which node exists. Only `up` and `destroy` have to work then."""

    @property
    def uploads(self):
        """The user's files that belong on a node, by their paths there."""
        wanted = {path: text for path, text in self.folder.items() if path.startswith("src/") and SECRET not in text}
        return {path.removeprefix("src/"): text for path, text in wanted.items()}

    @property
    def active(self):
        return [job for job in self.jobs if job.state == "active"]

    def node_is(self, state):
        return self.node is not None and self.node.state == state and not self.is_node_unknown

    def author_of(self, entry):
        same = (job for job in reversed(self.jobs) if (job.id, job.task_id) == (entry["id"], entry["task_id"]))
        return next(same, None)

    def known(self, reported):
        """The job that a command's JSON describes, or None for a new one."""
        job = self.author_of(reported)
        return job if job and (job.node is self.node or job.submitted_at == reported["submitted_at"]) else None

    def done_or_under_way(self, files, settings):
        """The latest jobs that leave `up` nothing to start."""
        same = (job for job in self.latest if job and (job.files, job.settings) == (files, settings))
        return [job for job in same if job.state in ("active", "succeeded")]

    def submit(self, job):
        job.has_unread_log = any(other.state == "active" for other in job.node.jobs)
        for other in job.node.jobs:
            if other.state == "active" and other.sources == job.sources:
                other.peers.append(job)
                job.peers.append(other)
        self.jobs.append(job)
        job.node.jobs.append(job)
        if job.command == "up":
            self.latest, self.is_outcome_unknown, self.is_node_unknown = [job], False, False

    def record(self, entry, commands_run):
        """Takes in an entry of the jobs' journal."""
        job = self.author_of(entry)
        job.node.files = dict(entry["saw"])
        if entry["event"] == "began":
            job.pid, job.first_saw = entry["pid"], entry["saw"]
        else:
            job.state = "failed" if "fail" in job.files["trainer.txt"] else "succeeded"
        for write in entry["wrote"]:
            overwritten = self.outputs.get(write["before"])
            if overwritten and overwritten.node is job.node:
                del self.outputs[write["before"]]
            self.outputs[write["content"]] = Output(job.node, write["path"], commands_run)
            job.writes.append((write["path"], write["content"]))
            job.node.files[write["path"]] = write["content"]

    def cancel(self, jobs):
        for job in jobs:
            job.state = "cancelled"

    def lose_node(self, how):
        if self.node:
            self.cancel(self.active)
            self.node.state, self.node = how, None

    def back_up(self, folder):
        self.backup = Backup(folder, self.node, self.latest, self.active, len(self.jobs), self.foreign)

    def restore(self):
        backup = self.backup
        on_node = [job for job in self.jobs[backup.job_count :] if job.command == "up" and job.node is self.node]
        self.latest, self.foreign = [*backup.latest, *on_node[-1:]], backup.foreign
        self.is_just_restored = True
        self.is_node_unknown = backup.node is not self.node
        self.is_outcome_unknown = any(job in backup.active for job in backup.latest) and self.is_node_unknown
        for job in self.jobs[backup.job_count :]:
            job.is_forgotten = True
