"""A loopback HTTP server that records requests and misbehaves on demand."""

import contextlib
import os
import socket
import ssl
import subprocess
import threading
from dataclasses import dataclass, field, replace
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
from processes import PATIENCE


def require_isolation():
    """Other people's servers and clients run only where they can reach nothing else."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip("needs a network namespace with only loopback, as from `unshare -n`")
    for name in list(os.environ):
        if name.startswith(("AWS_", "AZURE_", "MINIO_")) or name.lower().endswith("_proxy"):
            del os.environ[name]
    os.environ["AWS_SHARED_CREDENTIALS_FILE"] = os.environ["AWS_CONFIG_FILE"] = os.devnull
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


@dataclass
class Request:
    method: str
    target: str
    headers: Message
    body: bytes

    @property
    def path(self):
        return self.target.partition("?")[0]

    @property
    def query(self):
        pairs = [item.partition("=") for item in self.target.partition("?")[2].split("&") if item]
        return {unquote(name): unquote(value) for name, _, value in pairs}


@dataclass
class Reply:
    status: int = 200
    headers: dict = field(default_factory=dict)
    body: bytes = b""
    stop_at: int | None = None  # how much of the body goes out before `then`
    then: object = None  # called there; without it, the connection closes


# A fault takes a request and the means to answer it. It gives a Reply, or None to hang up.


def refuse(status, code=""):
    body = f"<Error><Code>{code}</Code></Error>".encode() if code else b""
    return lambda request, answer: Reply(status, {}, body)


def hang_up(request, answer):
    return None


def lose_answer(request, answer):
    answer(request)


def cut_body(request, answer):
    reply = answer(request)
    return replace(reply, stop_at=len(reply.body) // 2)


class Hold:
    """Stays silent until it is released: "before" or "after" acting, or "midway" in the reply."""

    def __init__(self, when="before"):
        self.when, self.reached, self.released = when, threading.Event(), threading.Event()

    def _wait(self):
        self.reached.set()
        self.released.wait(PATIENCE)

    def __call__(self, request, answer):
        if self.when == "midway":
            return replace(cut_body(request, answer), then=self._wait)
        if self.when == "before":
            self._wait()
        reply = answer(request)
        if self.when == "after":
            self._wait()
        return reply


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with self.server.lock:
            self.server.connections += 1
            self.server.sockets.add(self.connection)
        with contextlib.suppress(OSError):  # clients hang up when they are cancelled
            super().handle()
        with self.server.lock:
            self.server.sockets.discard(self.connection)

    def serve(self):
        length = int(self.headers.get("Content-Length", 0))
        # `self.path` has lost any second slash at its start.
        target = self.requestline.split()[1]
        request = Request(self.command, target, self.headers, self.rfile.read(length))
        reply = self.server.dispatch(request) if len(request.body) == length else None
        if reply is None:
            self.close_connection = True
            return
        self.send_response_only(reply.status)
        for name, value in {"Content-Length": len(reply.body), **reply.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        body = memoryview(b"" if self.command == "HEAD" else reply.body)
        self.wfile.write(body[: reply.stop_at])
        if reply.then:
            reply.then()
            self.wfile.write(body[reply.stop_at :])
        elif reply.stop_at is not None:
            self.close_connection = True

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    daemon_threads = False
    request_queue_size = 256

    def __init__(self, answer, certificate=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer, self.lock, self.sockets = answer, threading.Lock(), set()
        self.requests, self.faults, self.holds, self.connections = [], [], [], 0
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate, certificate.with_suffix(".key"))
            self.socket = context.wrap_socket(
                self.socket, server_side=True, do_handshake_on_connect=False
            )
        self.url = f"{'https' if certificate else 'http'}://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.01]).start()

    def inject(self, fault, method, containing="", times=1):
        """Applies the fault to the next requests of that method whose target holds the text."""
        with self.lock:
            self.faults += [(method, containing, fault)] * times
        if isinstance(fault, Hold):
            self.holds.append(fault)
        return fault

    def dispatch(self, request):
        with self.lock:
            self.requests.append(replace(request, body=request.body[: 1 << 12]))
            due = [f for f in self.faults if f[0] == request.method and f[1] in request.target]
            if due:
                self.faults.remove(due[0])
        return due[0][2](request, self.answer) if due else self.answer(request)

    def seen(self, method, containing=""):
        return [r for r in self.requests if r.method == method and containing in r.target]

    def drop_connections(self):
        with self.lock:
            for connection in self.sockets:
                with contextlib.suppress(OSError):
                    socket.socket.shutdown(connection, socket.SHUT_RDWR)

    def __exit__(self, *exception):
        self.shutdown()
        for hold in self.holds:
            hold.released.set()
        self.drop_connections()
        self.server_close()


def make_certificate(folder, names="IP:127.0.0.1"):
    """A self-signed certificate, with its key beside it."""
    path = folder / "server.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    files = ["-out", path, "-keyout", path.with_suffix(".key")]
    subprocess.run(
        [*command.split(), "-addext", f"subjectAltName={names}", *files],
        check=True,
        capture_output=True,
    )
    return path
