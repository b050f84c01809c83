"""A MOUNT whose store refuses some requests. A proxy in front of moto does the refusing."""

import threading
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support import until


@pytest.fixture
def guarded(machine, store):
    """A task's fields for a store that refuses uploads while the mark `refuse` is there."""

    class Proxy(BaseHTTPRequestHandler):
        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if self.command == "PUT" and (machine.marks / "refuse").exists():
                return self.send_error(403)
            upstream = HTTPConnection(store.address)
            upstream.request(self.command, self.path, body, dict(self.headers))
            answer = upstream.getresponse()
            self.send_response_only(answer.status)
            for header in answer.getheaders():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(answer.read())
            return upstream.close()

        do_GET = do_HEAD = do_PUT = do_DELETE = forward

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever).start()
        yield store.fields() | {"config": {"storage": {"endpoints": {"s3": f"http://127.0.0.1:{proxy.server_port}"}}}}
        proxy.shutdown()


def test_a_file_that_reaches_the_bucket_only_after_its_close_fails_the_job(machine, store, guarded):
    store.make("runs")
    run = f"mkdir ~/c/step; touch $MARKS/refuse; echo 1 >~/c/step/shard; echo closed; {until('allowed')}"
    machine.task(**guarded, file_mounts={"~/c": {"source": "s3://runs/team"}}, run=run)
    running = machine.start("up", "t.yaml", "--yes").wait_for("closed")
    assert list(store.objects("runs")) == ["team/step/"]
    (machine.marks / "refuse").unlink()
    machine.mark("allowed")
    assert "not in s3://runs/team when closed, and uploaded only now: step/shard" in running.finish(100).err
    assert store.objects("runs") == {"team/step/shard": b"1\n"}
    machine.run("destroy", "t", "--yes")
