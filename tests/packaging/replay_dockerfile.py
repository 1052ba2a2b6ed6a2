"""Runs the Dockerfile's steps, and then its command, in new Debian roots.

It stands in for a container engine, and knows only the instructions that the Dockerfile uses.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]
DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# What an engine passes in, or what a network with its own certificate authority needs.
HOST_FILES = ["/etc/hosts", "/etc/resolv.conf", "/usr/local/share/ca-certificates"]
HOST_VARIABLES = re.compile(r"(?i)\w+_proxy|PIP_\w+|SSL_CERT_FILE|CMAKE_BUILD_PARALLEL_LEVEL")
# The root is moved over the old one, as the kernel allows no user namespace in a plain chroot.
ENTER = """mount --rbind /dev "$0/dev" && mount -t proc none "$0/proc" &&
    mount --rbind /sys "$0/sys" && mount --rbind "$0" "$0" && cd "$0" && mount --move . / &&
    exec chroot . "$@" """


class Stage:
    def __init__(self, root):
        self.root, self.folder = root, "/"
        self.variables = {"PATH": DEFAULT_PATH, "HOME": "/root"}
        self.variables |= {k: v for k, v in os.environ.items() if HOST_VARIABLES.fullmatch(k)}

    def path(self, inside):
        return self.root / inside.lstrip("/")

    def run(self, command):
        variables = [f"{name}={value}" for name, value in self.variables.items()]
        enter = ["unshare", "--mount", "sh", "-c", ENTER, self.root]
        subprocess.run([*enter, "env", "-i", "-C", self.folder, *variables, *command], check=True)


def copy(source, destination):
    destination.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["cp", "-aHT", "--remove-destination", source, destination], check=True)


def bootstrap(image, root):
    suite = re.fullmatch(r"debian:(\w+)(-slim)?", image)[1]
    program = shutil.which("mmdebstrap") or "debootstrap"
    subprocess.run([program, "--variant=minbase", suite, root], check=True)
    stage = Stage(root)
    for name in filter(os.path.exists, HOST_FILES):
        copy(name, stage.path(name))
    return stage


def copy_project(destination):
    listing = ["git", "-C", PROJECT, "ls-files", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, text=True).splitlines():
        copy(PROJECT / name, destination / name)


def instructions():
    text = (PROJECT / "Dockerfile").read_text().replace("\\\n", "")
    return [line.split(None, 1) for line in text.splitlines() if line and line[0] != "#"]


def expand(text, variables):
    return re.sub(r"\$\{?(\w+)\}?", lambda match: variables[match[1]], text)


def replay(work):
    stages, arguments, stage = {}, {}, None
    for step, (instruction, rest) in enumerate(instructions()):
        print(f"== {instruction} {rest}", flush=True)
        match instruction, *rest.split():
            case "ARG", setting:
                arguments.update([setting.split("=", 1)])
            case "FROM", image, *alias:
                image = expand(image, arguments)
                stage = stages.pop(image, None) or bootstrap(image, work / str(step))
                stages.update(dict.fromkeys(alias[1:], stage))
            case "RUN", *_:
                stage.run(["/bin/sh", "-c", rest])
            case "ENV", setting:
                stage.variables.update([expand(setting, stage.variables).split("=", 1)])
            case "WORKDIR", folder:
                stage.folder = folder
                stage.path(folder).mkdir(parents=True, exist_ok=True)
            case "COPY", ".", destination:
                copy_project(stage.path(destination))
            case "COPY", origin, source, destination:
                if other := stages.get(origin.removeprefix("--from=")):
                    copy(other.path(source), stage.path(destination))
                else:  # a program from another image, for which this machine's own stands in
                    copy(shutil.which(Path(source).name), stage.path(destination))
            case "CMD", *_:
                stage.variables["TOWLINE_INTERFACES"] = "lo"
                stage.run(json.loads(rest))
            case _:
                sys.exit(f"{sys.argv[0]} cannot replay this instruction")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        replay(Path(folder))
