"""The receiver's side."""

from __future__ import annotations

import os
from weakref import finalize

from towline import _native
from towline._asyncio import _when_ended
from towline._errors import ClosedError, WaitTimeoutError
from towline._exit import Closing
from towline._gpu import current_stream
from towline._peer import Peer
from towline.weights._tensors import Tensors, await_streams

TYPE_CHECKING = False
if TYPE_CHECKING:
    from asyncio import Future
    from collections.abc import Iterable, Mapping
    from typing import Any, NoReturn, Self

    from towline._agent import Agent
    from towline._store import Name, Store

_STATES = {0: "done", 1: "running"}


class Pull(Closing):
    """A pull or a load. Wait for it, poll it or await it. Dropping or closing it cancels it."""

    def __init__(
        self,
        agent: Agent,
        name: bytes,
        source: _native.Owner | tuple[_native.Owner, ...],
        into: Mapping[str, Any],
    ) -> None:
        self._agent = agent
        self._tensors = Tensors(are_written=True)
        self._close_store: finalize[[], Pull] | None = None

        def start(records: list[Any], keep: object) -> None:
            self._pull = _native.Pull(agent, name, source, records, keep)
            self._start()

        try:
            self._tensors.give(into, start)
        except BaseException:
            if hasattr(self, "_pull"):  # the traceback would keep it running
                self.close()
            raise

    def _start(self) -> None:
        gpus = sorted(self._tensors.gpus)
        await_streams(self._agent, gpus[1:])
        self._pull.post(*((gpus[0], current_stream(gpus[0])) if gpus else ()))

    def post(self) -> Self:
        """Start it again after it has ended. A pull keeps its plan, and gets the latest version."""
        self._start()
        try:  # while it runs, since the memory that it fills is held either way
            self._tensors.check_unmoved()
        except BaseException:
            self.cancel()
            raise
        return self

    def poll(self) -> bool:
        """True once it has succeeded, False while it runs. Raises if it failed."""
        return self._pull.wait(0)

    def wait(self, timeout: float | None = None) -> Self:
        """Return it once it has succeeded. After a WaitTimeoutError or Ctrl-C it still runs."""
        if not self._pull.wait(timeout):
            raise WaitTimeoutError(
                f"{self!r} is still running after {timeout} s; wait again, or cancel it"
            )
        return self

    def cancel(self) -> None:
        """End it if it is running. Afterwards nothing writes its tensors."""
        self._pull.cancel()

    def close(self) -> None:
        """Cancel it, and let go of its tensors. Closing again does nothing."""
        self._pull.close()
        self._tensors.forget()
        if self._close_store:
            self._close_store()

    @property
    def state(self) -> str:
        """'running', 'done' or 'failed'."""
        return _STATES.get(self._pull.describe()[0], "failed")

    @property
    def version(self) -> int | None:
        """Of the tensors, once a pull has succeeded."""
        return self._pull.describe()[1] or None

    @property
    def nbytes(self) -> int:
        """How much there is to fill, with tied tensors counted once; 0 until it is planned."""
        return self._pull.describe()[2]

    @property
    def bytes_done(self) -> int:
        return self._pull.describe()[3]

    @property
    def bytes_relayed(self) -> int:
        """How much came from another receiver."""
        return self._pull.describe()[4]

    @property
    def plan_duration(self) -> float:
        """Seconds that it took to get the shapes and to plan; 0 if the plan was kept."""
        return self._pull.describe()[5]

    @property
    def duration(self) -> float | None:
        """Seconds from posting to the end."""
        return self._pull.describe()[6] or None

    # A pull has a coroutine's methods, as a Transfer does, so that a task that is cancelled before
    # its first step still cancels it.

    def send(self, value: None = None) -> Future[None]:
        try:
            if not self.poll():
                return next(iter(_when_ended(self._agent, self._pull)))  # type: ignore[no-any-return]
        except BaseException:
            self.cancel()
            raise
        raise StopIteration(self)

    def throw(self, error: BaseException | type[BaseException], *details: object) -> NoReturn:
        self.cancel()
        raise error

    def __await__(self) -> Any:
        return self

    __next__ = send

    def __repr__(self) -> str:
        try:
            return f"<Pull {self.state}: {self.bytes_done} of {self.nbytes} bytes>"
        except ClosedError:
            return "<Pull of the parent process>"


def pull(agent: Agent, name: str, peers: Peer | Iterable[Peer], *, into: Mapping[str, Any]) -> Pull:
    """Fill the tensors with one version of the model that each of the peers has published."""
    listed = [peers] if isinstance(peers, Peer) else list(peers)
    for peer in listed:
        if not isinstance(peer, Peer):
            raise TypeError(f"expected peers, as agent.connect() gives, not {peer!r:.60}")
    return Pull(agent, name.encode(), tuple(peer._owner for peer in listed), into)


def load(agent: Agent, path: Name, *, into: Mapping[str, Any], store: Store | None = None) -> Pull:
    """Fill the tensors from a safetensors file, an index, or a folder or prefix that has them.

    `path` is on a disk, is "s3://bucket/prefix", or is in a `store` that the agent has opened.
    """
    if store is not None:
        return Pull(agent, _encode(store, path), store._owner, into)
    if isinstance(path, str) and path[:5].lower() == "s3://":
        bucket, _, path = path[5:].partition("/")
        store = agent.open_store("s3", bucket=bucket)
    else:
        store = agent.open_store("file")
    try:
        loading = Pull(agent, _encode(store, path), store._owner, into)
    except BaseException:
        store.close()
        raise
    loading._close_store = finalize(loading, store.close)
    return loading


def _encode(store: Store, path: Name) -> bytes:
    """A path on a disk is made absolute, so that it survives a change of directory."""
    encoded = store._encode(path)
    return os.path.join(os.getcwdb(), encoded) if store.kind == "file" else encoded
