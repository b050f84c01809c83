"""Clients and daemons of different releases: when a daemon is replaced, and when it must not be."""

import logging
import signal

import pytest

from skyiac.errors import SkyiacError
from skyiac.executor import launch
from skyiac.executor.logs import LogCursor
from skyiac.executor.upgrade import upgrade_idle_agents
from skyiac.state.approval import JobSpec
from tests.agent.cluster import Cluster
from tests.promises import release
from tests.support import eventually, is_alive

WAITS = "echo ran >> $MARKS/ran; until [ -e $MARKS/go ]; do sleep 0.05; done; echo end"
LATER = "ALL = ALL | {'future'}"


@pytest.fixture
def earlier(machine):
    cluster = Cluster(machine)
    for rank in (0, 1):
        cluster.start_agent(rank, release.source())
    cluster.configure_as_the_release_did()
    return cluster


def follow(cluster, job_id, output=None, **options):
    output = [] if output is None else output
    with cluster.connection(0) as head:
        cursor = LogCursor(job_id, lambda phase, rank, data: output.append(data))
        return cursor.read_node(head, lambda _: None, follow=True, **options)["status"]


@pytest.fixture
def without_tls(machine):
    """A cluster whose daemons are older than this client, and yet can take work."""
    cluster = Cluster(machine)
    for rank in (0, 1):
        cluster.start_agent(rank, capabilities="ALL = ALL - {TLS}")
    cluster.configure_as_the_release_did()
    return cluster


def test_daemons_of_the_earlier_release_are_followed_and_cancelled_and_upgraded_only_when_idle(machine, earlier):
    daemons, running = earlier.daemons(), earlier.submit(WAITS)
    assert follow(earlier, earlier.submit("true")) == "SUCCEEDED"
    assert not upgrade_idle_agents(earlier, earlier.nodes)
    with earlier.connection(0) as head:
        head.call("cancel", jobs=[running], reason="")
    assert follow(earlier, running) == earlier.record(running)["status"] == "CANCELLED"
    assert earlier.daemons() == daemons

    assert upgrade_idle_agents(earlier, earlier.nodes) and not any(map(is_alive, daemons))
    daemons = earlier.daemons()
    assert upgrade_idle_agents(earlier, earlier.nodes) and earlier.daemons() == daemons


def test_an_older_daemon_that_can_take_work_keeps_running_while_it_is_busy(machine, without_tls):
    daemons, running = without_tls.daemons(), without_tls.submit(WAITS)
    without_tls.configure()
    assert follow(without_tls, without_tls.submit("true")) == "SUCCEEDED" and without_tls.daemons() == daemons
    assert without_tls.settings(1)["certificate"] is None
    machine.mark("go")
    assert without_tls.finish(running) == "SUCCEEDED"
    without_tls.configure()
    assert not any(map(is_alive, daemons)) and without_tls.settings(1)["certificate"]


def test_an_upgrade_does_not_make_the_setup_look_outdated(without_tls):
    assert without_tls.finish(without_tls.submit("true", setup="true", setup_key="key")) == "SUCCEEDED"
    assert upgrade_idle_agents(without_tls, without_tls.nodes)
    with without_tls.connection(0) as head:
        assert head.call("setup") == {"outdated": None}
        without_tls.restart_daemon(0)
        assert "restarted" in head.call("setup")["outdated"]


def test_a_job_that_is_staged_but_not_yet_submitted_keeps_its_daemons(earlier):
    with earlier.connection(0) as head:
        head.call("stage", **launch.job_order(1, JobSpec(run="true", secret_names=("S",)), {}, {"S": "value"}))
    assert not upgrade_idle_agents(earlier, earlier.nodes)


def test_a_daemon_that_cannot_take_work_is_replaced_unless_that_loses_secrets(machine, earlier):
    daemons, running = earlier.daemons(), earlier.submit(WAITS)
    eventually(lambda: len(machine.marked("ran")) == 2)
    with_secrets = earlier.submit("true", {"S": "value"}, setup="sleep 300")
    with pytest.raises(SkyiacError, match=f"holds the secrets of job {with_secrets}"):
        earlier.configure()
    with earlier.connection(0) as head:
        head.call("cancel", jobs=[with_secrets], reason="")
    assert earlier.daemons() == daemons
    earlier.configure()
    machine.mark("go")
    assert not any(map(is_alive, daemons)) and earlier.finish(running) == "SUCCEEDED"
    assert earlier.output(running, 1) == "end\n" and len(machine.marked("ran")) == 2


def test_a_later_daemon_is_never_downgraded_even_after_it_dies(machine):
    cluster = Cluster(machine, 1)
    cluster.start_agent(0, capabilities=LATER)
    daemon = cluster.daemon(0)
    cluster.configure()
    with cluster.connection(0) as head:
        head.call("upgrade")
    assert upgrade_idle_agents(cluster, cluster.nodes) and cluster.daemon(0) == daemon
    cluster.restart_daemon(0)
    with cluster.connection(0) as head:
        assert "future" in head.capabilities


@pytest.mark.parametrize(
    ("edit", "advice"),
    [
        (f"{LATER}; REQUIRED_OF_CLIENTS = {{'future'}}", "needs a client that has future. Upgrade skyiac"),
        ("ALL = frozenset({'future'})", "lacks safe-jobs, and replacing it would lose"),
    ],
)
def test_a_daemon_that_this_client_can_neither_use_nor_replace_is_a_clear_error(machine, edit, advice):
    cluster = Cluster(machine, 1)
    cluster.start_agent(0, capabilities=edit)
    daemon = cluster.daemon(0)
    with pytest.raises(SkyiacError, match=advice):
        cluster.configure()
    assert is_alive(daemon)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["follow", "cancel", "upgrade"])
def test_a_daemon_that_hangs_is_restarted_by_a_change_and_never_by_observing(machine, way):
    cluster = Cluster(machine, 1)
    cluster.configure()
    hung, job = cluster.daemon(0), cluster.submit(WAITS)
    eventually(lambda: machine.marked("ran"))
    hung.send_signal(signal.SIGSTOP)
    machine.mark("go")
    if way == "follow":
        with pytest.raises(SkyiacError, match="The agent hangs"):
            follow(cluster, job, output := [])
        assert output == [b"end\n"] and cluster.record(job)["status"] == "RUNNING" and is_alive(hung)
        follow(cluster, job, replace_hung=True)
    elif way == "cancel":
        with cluster.connection(0) as head:
            head.call("cancel", jobs=[], reason="")
    else:
        upgrade_idle_agents(cluster, cluster.nodes)
    assert not is_alive(hung) and cluster.finish(job) == "SUCCEEDED"


def test_the_debug_log_names_operations_and_no_secret(machine, caplog):
    cluster = Cluster(machine)
    with caplog.at_level(logging.DEBUG, "skyiac"):
        cluster.configure()
        cluster.submit("true", {"S": "a secret value"})
    assert all(f"n1: {text}" in caplog.text for text in ("connected after", "configure ended after", "stage ended"))
    assert not any(text in caplog.text for text in ("a secret value", "PRIVATE", cluster.settings(0)["key"]))
