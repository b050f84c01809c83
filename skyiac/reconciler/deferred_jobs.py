"""A deferred job is one that was left for nodes that had not started. Here it is seen to arrive, or withdrawn."""

from skyiac.agent.protocol import operations as ops
from skyiac.executor.connection import connected, on_each
from skyiac.targets.cluster import Cluster


def confirm_delivery(cluster: Cluster) -> Cluster:
    """For nodes that are up. Once every node has read the deferred job it is deleted, since it holds secrets."""
    addresses = [node.address for node in cluster.nodes]
    with connected(cluster.target, cluster.nodes) as connections:
        answers = on_each(lambda connection: connection.request(ops.INTRODUCE({"addresses": addresses})), connections)
    if cluster.target.deferred_jobs and all(answer["opened"] for answer in answers):
        cluster.target.deferred_jobs.take_back(cluster.nodes)
        return cluster.again()
    return cluster


def withdraw(cluster: Cluster, *, keep_place: bool) -> bool:
    """Returns False if the nodes have the job already.

    The nodes are deleted too, unless `keep_place` is set and none of them can have read the job.
    """
    cluster = cluster.again()
    if cluster.status == "UP" and not (cluster.has_deferred_job and confirm_delivery(cluster).has_deferred_job):
        return False
    if cluster.target.deferred_jobs:
        cluster.target.deferred_jobs.take_back(cluster.nodes)
    if not (keep_place and all(node.wait and node.wait.stage != "start" for node in cluster.again().nodes)):
        cluster.target.clear([node.resource for node in cluster.nodes])
    return True
