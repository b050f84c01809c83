"""`--debug` with each kind of remote state."""

import re

import pytest

from tests.lab.state.servers import PASSWORD, REMOTE


@pytest.mark.parametrize("kind", REMOTE)
def test_requests_and_locks_are_logged_without_credentials(machine, server):
    machine.task(run="true")
    log = machine.up("t.yaml", "--debug").err
    assert re.search(r"skyiac\.state\.remote\.\w+: (PUT|POST|INSERT) \S+/ledger/\S+ took \d+\.\d+ s", log)
    assert "Took the lock skyiac/projects/default/t/lock" in log
    assert PASSWORD not in log and machine.env["PULUMI_CONFIG_PASSPHRASE"] not in log
    assert "AWS4-HMAC" not in log  # the start of a signature, which botocore's own debug log would show
