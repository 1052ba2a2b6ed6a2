"""Finding agents by name, through etcd."""

from __future__ import annotations

from towline._errors import InvalidError
from towline._exit import Closing
from towline._peer import Peer
from towline._region import ids_of
from towline._threads import in_thread

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from towline import _native
    from towline._region import Region


class Directory(Closing):
    """An agent's entries in etcd, and its watches on others'. An entry is metadata under a label.

    Calls that have a timeout block, and try every endpoint again until it passes.
    """

    def __init__(self, handle: _native.Directory) -> None:
        self._handle = handle

    def publish(
        self,
        regions: Iterable[Region] | None = None,
        label: str | None = None,
        timeout: float | None = 30,
    ) -> None:
        """Store the agent's metadata as it is now, or the given regions' under a label.

        The entry lasts until it is withdrawn, or the agent closes or dies. Whoever can read it may
        use the regions in it.
        """
        if regions is None and label:
            raise InvalidError("a label is for partial metadata; give its regions")
        self._handle.publish(label, ids_of(regions), timeout)

    def withdraw(self, label: str | None = None, timeout: float | None = 30) -> None:
        """Remove all of the agent's entries, or the one with that label."""
        self._handle.withdraw(label, timeout)

    def fetch(
        self,
        name: str,
        label: str | None = None,
        timeout: float | None = 30,
        *,
        watch: bool = False,
    ) -> Peer:
        """Load that agent's entry, waiting for it if need be; with `watch`, go on to watch it."""
        return Peer(self._handle.look_up(name, label, timeout, True, watch))

    async def fetch_async(
        self,
        name: str,
        label: str | None = None,
        timeout: float | None = 30,
        *,
        watch: bool = False,
    ) -> Peer:
        """`fetch`, in asyncio. Cancelling ends the wait."""
        return await in_thread(lambda: self.fetch(name, label, timeout, watch=watch))

    def watch(self, name: str, label: str | None = None, timeout: float | None = 30) -> None:
        """From now on, load the entry when it appears or changes, and remove the peer when it goes.

        This waits for etcd, but not for the entry.
        """
        self._handle.look_up(name, label, timeout, False, True)

    def unwatch(self, name: str, label: str | None = None) -> None:
        """End that watch, if there is one. The peer stays loaded."""
        self._handle.unwatch(name, label)

    def next_change(self, timeout: float | None = None) -> tuple[str, str, bool] | None:
        """(name, label, whether it is there) of a watched entry, or None after the timeout.

        Only the latest change of each is kept, so nobody has to take them.
        """
        return self._handle.next_change(timeout)

    def close(self) -> None:
        """Withdraw everything and end the watches. Peers stay loaded."""
        self._handle.close()
