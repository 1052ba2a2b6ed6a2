"""Real servers for `make test LABEL=cluster`, which unpacks Debian's into build/cluster."""

import shutil
import socket
import subprocess
from pathlib import Path

import pytest
from nixl_support import until
from objects_http import require_isolation
from remote import Child


def program(name):
    require_isolation()
    unpacked = Path(__file__).parents[2] / "build/cluster/usr/bin"
    found = shutil.which(name, path=unpacked) or shutil.which(name)
    return found or pytest.skip(f"needs {name} on PATH, or from `make test LABEL=cluster`")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Etcd(Child):
    """One member. With `tls`, the path of a certificate beside its key, it demands that one too."""

    def __init__(self, folder, tls=None):
        self.data, self.tls = folder / "data", tls
        self.address = f"127.0.0.1:{free_port()}"
        self.url = f"{'https' if tls else 'http'}://{self.address}"
        self.peer_url = f"http://127.0.0.1:{free_port()}"
        self.name, self.members = folder.name, [self]

    def launch(self):
        members = ",".join(f"{member.name}={member.peer_url}" for member in self.members)
        flags = [f"--name={self.name}", f"--data-dir={self.data}", f"--initial-cluster={members}"]
        flags += [f"--{kind}-client-urls={self.url}" for kind in ("listen", "advertise")]
        flags += [f"--{kind}-peer-urls={self.peer_url}" for kind in ("listen", "initial-advertise")]
        flags += ["--heartbeat-interval=30", "--election-timeout=300", "--bcrypt-cost=4"]
        if self.tls:
            flags += [f"--cert-file={self.tls}", f"--key-file={self.tls.with_suffix('.key')}"]
            flags += [f"--trusted-ca-file={self.tls}", "--client-cert-auth"]
        self.process = subprocess.Popen([program("etcd"), *flags], stderr=subprocess.DEVNULL)

    def start(self):
        self.launch()
        self.wait()
        return self

    def wait(self):
        def is_up():
            assert self.process.poll() is None, "etcd has exited"
            with socket.socket() as probe:
                host, port = self.address.split(":")
                return probe.connect_ex((host, int(port))) == 0

        until(is_up)

    def control(self, *arguments, given=b""):
        command = [program("etcdctl"), f"--endpoints={self.url}", "--command-timeout=60s"]
        if self.tls:
            command += [f"--cacert={self.tls}", f"--cert={self.tls}"]
            command += [f"--key={self.tls.with_suffix('.key')}"]
        return subprocess.check_output([*command, *arguments], input=given).decode()

    def entries(self):
        return list(filter(None, self.control("get", "--prefix", "--keys-only", "").splitlines()))
