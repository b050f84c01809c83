"""One run of `exec` in a pod: Kubernetes' numbered streams over a WebSocket."""

from __future__ import annotations

import json
import select
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar
from urllib.parse import urlencode, urlparse

from skyiac.targets.kubernetes import names
from skyiac.targets.kubernetes.api import CONNECT_SECONDS, Api
from skyiac.targets.kubernetes.names import Address
from skyiac.transport import UnreachableError

if TYPE_CHECKING:
    import websocket

STDIN, STDOUT, STDERR, _STATUS, RESIZE, _CLOSE = 0, 1, 2, 3, 4, 255
_WITH_HALF_CLOSE = "v5.channel.k8s.io"
_FRAME_BYTES = 1 << 16
_PING_SECONDS = 25
"""Load balancers cut a connection that has been idle for a minute."""

T = TypeVar("T")


class _Duplex:
    """Lets one thread read a TLS socket while another writes, which OpenSSL allows only in turns."""

    def __init__(self, plain: socket.socket, on_idle: Callable[[], object]) -> None:
        plain.setblocking(False)
        self.plain, self._on_idle, self._turn = plain, on_idle, threading.Lock()

    def recv(self, count: int) -> bytes:
        return self._when_ready(lambda: self.plain.recv(count), select.POLLIN)

    def send(self, data: bytes) -> int:
        return self._when_ready(lambda: self.plain.send(data), select.POLLOUT)

    def gettimeout(self) -> None:
        """None, as for a socket that blocks."""

    def close(self) -> None:
        """Wakes whoever waits. The descriptor goes with the last reference, so nobody can use a recycled one."""
        with suppress(OSError):
            socket.socket.shutdown(self.plain, socket.SHUT_RDWR)

    def _when_ready(self, attempt: Callable[[], T], event: int) -> T:
        import ssl

        while True:
            with self._turn, suppress(ssl.SSLWantReadError, ssl.SSLWantWriteError, BlockingIOError):
                return attempt()
            poll = select.poll()
            poll.register(self.plain, event)
            if not poll.poll(_PING_SECONDS * 1000) and event == select.POLLIN:
                self._on_idle()


class Exec:
    def __init__(self, api: Api, pod: Address, argv: Sequence[str], *, terminal: bool = False) -> None:
        wanted = {"stdin": "true", "stdout": "true", "tty" if terminal else "stderr": "true"}
        query = urlencode({"container": names.CONTAINER, "command": argv, **wanted}, doseq=True)
        self._socket = _connect(api, pod, f"{pod.path}/exec?{query}")
        assert self._socket.sock
        self._duplex = self._socket.sock = _Duplex(self._socket.sock, self._socket.ping)  # type: ignore[assignment]
        self.exit_code: int | None = None
        self.failure = ""
        """Why the command could not be run."""

    def send(self, stream: int, data: bytes) -> None:
        import websocket

        try:
            for start in range(0, len(data), _FRAME_BYTES):
                self._socket.send_binary(bytes([stream]) + data[start : start + _FRAME_BYTES])
        except (websocket.WebSocketException, OSError) as error:
            raise BrokenPipeError(str(error)) from error

    def end_input(self) -> None:
        """Clusters before 1.30 cannot pass it on."""
        if self._socket.subprotocol == _WITH_HALF_CLOSE:
            self.send(_CLOSE, bytes([STDIN]))

    def receive(self) -> tuple[int, bytes] | None:
        """The next output. None at the end, whether of the command or of the connection."""
        import websocket

        with suppress(websocket.WebSocketException, OSError):
            while (frame := self._socket.recv_data())[0] != websocket.ABNF.OPCODE_CLOSE:
                data = bytes(frame[1])
                if data[1:] and data[0] == _STATUS:
                    self._note(json.loads(data[1:]))
                    return None
                if data[1:]:
                    return data[0], data[1:]
        return None

    def _note(self, status: names.Manifest) -> None:
        causes = status.get("details", {}).get("causes", ())
        codes = [int(cause["message"]) for cause in causes if cause.get("reason") == "ExitCode"]
        self.exit_code = 0 if status.get("status") == "Success" else next(iter(codes), None)
        self.failure = status.get("message", "") if self.exit_code is None else ""

    def close(self) -> None:
        self._duplex.close()


def _connect(api: Api, pod: Address, path: str) -> websocket.WebSocket:
    """The library's own way has no time limit, and keeps all output in memory."""
    import ssl

    import websocket

    config = api.configuration
    tls = {
        "cert_reqs": ssl.CERT_REQUIRED if config.verify_ssl else ssl.CERT_NONE,
        "ca_certs": config.ssl_ca_cert,
        "certfile": config.cert_file,
        "keyfile": config.key_file,
        "server_hostname": config.tls_server_name,
    }
    proxy = urlparse(config.proxy or "")
    try:
        return websocket.create_connection(
            "ws" + config.host.rstrip("/").removeprefix("http") + path,
            timeout=8 * CONNECT_SECONDS,
            header=api.headers(),
            subprotocols=[_WITH_HALF_CLOSE, "v4.channel.k8s.io"],
            sslopt={key: value for key, value in tls.items() if value is not None},
            http_proxy_host=proxy.hostname,
            http_proxy_port=proxy.port or 0,
            http_proxy_auth=(proxy.username, proxy.password) if proxy.username else None,
            http_no_proxy=config.no_proxy.split(",") if config.no_proxy else None,
        )
    except websocket.WebSocketBadStatusException as error:
        refusal = api.refusal(error.status_code, error.resp_body or b"")
        if error.status_code in (401, 403):
            raise refusal from error
        raise UnreachableError(f"Could not run a command in {pod}. {refusal}") from error
    except (websocket.WebSocketException, OSError) as error:
        raise api.unreachable(error) from error
