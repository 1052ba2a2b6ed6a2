"""Using up this process's descriptors, and seeing which a forked child keeps."""

import contextlib
import os
import resource

_hogs = []


def exhaust(but=0):
    """Takes every descriptor but that many, until `relieve()`."""
    limit = max(number for number, _ in listed()) + 32
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (limit, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )
    with contextlib.suppress(OSError):
        while True:
            _hogs.append(os.dup(2))
    for _ in range(but):
        os.close(_hogs.pop())


def relieve():
    while _hogs:
        os.close(_hogs.pop())


def listed():
    found = set()
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            found.add((int(name), os.readlink(f"/proc/self/fd/{name}")))
    return found


def child_differs_from(before):
    """What a forked child has that was not there before, and what it lacks."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            kept = {each for each in listed() if each[0] not in (reader, writer)}
            os.write(writer, "\n".join(name for _, name in kept ^ before).encode())
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader) as report:
        names = report.read().splitlines()
    os.waitpid(child, 0)
    return names
