"""Jobs that only their nodes know, because the state has been restored from a backup that is older than they are."""

from collections.abc import Mapping
from contextlib import suppress

from skyiac.agent.protocol.wire import Message
from skyiac.errors import SkyiacError
from skyiac.state import last_jobs
from skyiac.state.entries import JobCreated
from skyiac.state.history import History
from skyiac.state.stack import StackState
from skyiac.targets.cluster import Cluster


def unknown_to_the_plan(task: str, job_id: int) -> SkyiacError:
    return SkyiacError(
        f"Job {job_id} of {task} is under way, which the plan did not know, so no job was started. Run it again."
    )


def last_known(history: History, task: str) -> int:
    return max(history.jobs.get(task, ()), default=0)


def entries_for(cluster: Cluster, queue: Message) -> list[JobCreated]:
    """From the head's answer. A job from an earlier release brings no entry of its own."""
    found = []
    for spec in queue["unknown"]:
        unknown = {"job_kind": "exec", "name": "unknown", "task_id": spec["variables"]["SKYPILOT_TASK_ID"]}
        nodes = {"head": cluster.nodes[0].id, "cluster": cluster.id}
        known = {"task": cluster.task, "job": spec["id"], "num_nodes": spec["num_nodes"]}
        facts = {**unknown, **nodes, **spec.get("created", {}), **known, "serial": None, "first_attempt": None}
        found.append(JobCreated.model_validate(facts))
    return found


def look_for(stack: StackState, clusters: Mapping[str, Cluster]) -> list[JobCreated]:
    """Asks only the heads to which this machine has given a job that the ledger lacks."""
    found = []
    for task, job_id in last_jobs.by_task(stack).items() if clusters else ():
        cluster = clusters.get(task)
        # The ledger is read last, since a job enters it before it is noted.
        if cluster and cluster.status == "UP" and job_id > (known := last_known(stack.ledger.read(), task)):
            from skyiac.executor.connection import Connection

            with suppress(SkyiacError), Connection(cluster.target, cluster.nodes[0]) as head:
                found += entries_for(cluster, head.call("queue", known=known))
    return found
