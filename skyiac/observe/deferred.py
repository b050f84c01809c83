"""Work that was left for nodes that had not started: seeing it arrive, and taking it back."""

from skyiac.executor.connection import connected, on_each
from skyiac.targets.cluster import Cluster


def hand_over(cluster: Cluster) -> Cluster:
    """For nodes that are up. Once each has opened the parcel it is removed, since it holds secrets."""
    addresses = [node.address for node in cluster.nodes]
    with connected(cluster.target, cluster.nodes) as connections:
        answers = on_each(lambda connection: connection.call("introduce", addresses=addresses), connections)
    if cluster.target.deferred_jobs and all(answer["opened"] for answer in answers):
        cluster.target.deferred_jobs.take_back(cluster.nodes)
        return cluster.again()
    return cluster


def withdraw(cluster: Cluster, *, keep_place: bool) -> bool:
    """False if it is too late. With `keep_place`, nodes that cannot have seen the parcel stay in their queue."""
    cluster = cluster.again()
    if cluster.status == "UP" and not (cluster.has_deferred_job and hand_over(cluster).has_deferred_job):
        return False
    if cluster.target.deferred_jobs:
        cluster.target.deferred_jobs.take_back(cluster.nodes)
    if not (keep_place and all(node.wait and node.wait.stage != "start" for node in cluster.again().nodes)):
        cluster.target.clear([node.resource for node in cluster.nodes])
    return True
