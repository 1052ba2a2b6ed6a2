"""A second process, which holds one object and runs the calls that it is sent."""

import ctypes
import io
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import IO, Any

from harness.rounds import verify

BENCH = Path(__file__).absolute().parents[1]
PATIENCE = 900  # seconds
PR_SET_PDEATHSIG = 1


class Partner:
    """`command` runs Python. The process ends with a `with` block, or when this process does.

    A call names a method of the held object, or is a function. If the object has a method `idle`,
    the process calls that for as long as no call waits.
    """

    def __init__(
        self,
        command: Sequence[str | Path] = (sys.executable,),
        environment: Mapping[str, str] = os.environ,
        log: IO[bytes] | None = None,
    ) -> None:
        self.pipe, theirs = Pipe()
        folders = [str(BENCH), str(BENCH / "compare")]
        program = f"import sys; sys.path[:1] = {folders}; import harness.partner as p; p.serve()"
        arguments = [*command, "-c", program, str(theirs.fileno()), Path(sys.argv[0]).stem]
        self.process = subprocess.Popen(
            arguments, pass_fds=[theirs.fileno()], env=environment, stdout=log, stderr=log
        )
        theirs.close()

    def hold(self, make: Callable[[], object]) -> "Partner":
        """Has the process drop its object and hold `make()`, while this process goes on."""
        self.pipe.send((None, make))
        return self

    def begin(self, call: str | Callable[..., object], *arguments: object) -> None:
        self.pipe.send((call, arguments))

    def finish(self) -> Any:
        if not self.pipe.poll(PATIENCE):
            raise TimeoutError(f"a second process gave no answer in {PATIENCE} s")
        return self.pipe.recv()

    def call(self, call: str | Callable[..., object], *arguments: object) -> Any:
        self.begin(call, *arguments)
        return self.finish()

    def check(self, ours: Any, size: int, here: Any, there: Any, method: str = "digest") -> None:
        """Compares blocks of `ours` with blocks of the partner's object, by their digests."""
        self.begin(method, size, there)
        verify(ours.digest(size, here) == self.finish(), f"BYTES in blocks of {size} B")

    def __enter__(self) -> "Partner":
        return self

    def __exit__(self, *exception: object) -> None:
        self.process.kill()
        self.process.wait()
        self.pipe.close()


def on_all(partners: list[Partner], call: str, *arguments: object) -> list[Any]:
    for partner in partners:
        partner.begin(call, *arguments)
    return [partner.finish() for partner in partners]


class CallUnpickler(pickle.Unpickler):
    """Finds the parent's __main__ by its script's name, which the command line gives."""

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(sys.argv[2] if module == "__main__" else module, name)


def serve() -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    pipe = Connection(int(sys.argv[1]))
    held: Any = None
    while True:
        while hasattr(held, "idle") and not pipe.poll():
            held.idle()
        try:
            call, arguments = CallUnpickler(io.BytesIO(pipe.recv_bytes())).load()
        except EOFError:
            os._exit(0)  # some libraries take long to close
        if call:
            pipe.send((getattr(held, call) if isinstance(call, str) else call)(*arguments))
        else:
            held = None  # its memory is freed before the next object's is allocated
            held = arguments()
