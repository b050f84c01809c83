"""What a task on a shared host gets when it says nothing of timers or of who may connect."""

import re
import urllib.request

import pytest

fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


@pytest.mark.parametrize(("kind", "timer"), [("pool", None), ("slurm", (60, True))])
def test_a_port_is_forwarded_and_only_an_allocation_has_a_timer(request, kind, timer):
    machine = request.getfixturevalue(kind)
    serve = "echo from the node > page; python3 -u -m http.server -b 127.0.0.1 8080"
    machine.task(resources={"ports": 8080}, run=serve)
    up = machine.start("up", "t.yaml", "--yes").wait_for("Serving HTTP")
    [address] = re.findall(r"port 8080 is at (127\.0\.0\.1:\d+)", up.printed())
    assert fetch(f"http://{address}/page").read() == b"from the node\n"
    up.press_ctrl_c().finish(None)
    rule = machine.status()["autostop"]
    assert (rule and (rule["idle_minutes"], rule["down"])) == timer
    machine.run("destroy", "t", "--yes")
    machine.assert_nothing_is_left()
