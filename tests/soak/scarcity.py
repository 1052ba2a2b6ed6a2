"""What a soak worker is kept short of: descriptors, and room in the pipe that its log goes to."""

import fcntl
import os
import resource
import sys
import threading
import time
from contextlib import contextmanager

import towline

MOST_DESCRIPTORS = 192
PIPE_SIZE = 4096


class Descriptors:
    def __init__(self):
        resource.setrlimit(resource.RLIMIT_NOFILE, (MOST_DESCRIPTORS, MOST_DESCRIPTORS))
        self.short_until = 0

    def exhaust(self, seconds):
        """Takes every free descriptor, and each that becomes free."""
        taken, end = [], time.monotonic() + seconds
        self.short_until = float("inf")
        while time.monotonic() < end:
            try:
                taken.append(os.dup(0))
            except OSError:
                time.sleep(0.001)
        for descriptor in taken:
            os.close(descriptor)
        self.short_until = time.monotonic()

    @contextmanager
    def needing_one(self):
        """For a call that needs a new descriptor, and so may fail while none is free."""
        start = time.monotonic()
        try:
            yield
        except towline.WaitTimeoutError:
            raise
        except (towline.TowlineError, OSError):
            if start > self.short_until:
                raise


class LogPipe:
    """Standard error becomes a pipe that a Python thread drains, as in a notebook."""

    def __init__(self):
        sys.stderr = os.fdopen(os.dup(2), "w", buffering=1)
        self.outlet, inlet = os.pipe()
        fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, PIPE_SIZE)
        os.dup2(inlet, 2)
        os.close(inlet)
        self.pause = 0.02
        threading.Thread(target=self.drain, daemon=True).start()

    def drain(self):
        while os.read(self.outlet, PIPE_SIZE):
            time.sleep(self.pause)

    @contextmanager
    def clogged(self):
        """The application's own output keeps the pipe full, and the thread drains it seldom."""
        is_over = threading.Event()

        def chatter():
            while not is_over.is_set():
                os.write(2, b"." * PIPE_SIZE)

        usual, self.pause = self.pause, 0.5
        threading.Thread(target=chatter, daemon=True).start()
        try:
            yield
        finally:
            is_over.set()
            self.pause = usual
