"""Another agent, as this one knows it."""

from __future__ import annotations

from towline import _exit
from towline._errors import ClosedError, TowlineError
from towline._region import Regions

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Self

    from towline._native import Message, Owner, Transfer

_LINGER_TIME = 1  # seconds, as when an agent closes


class Peer(Regions):
    """One incarnation of another agent. `peer["name"]` gives one of its regions."""

    __slots__ = ("_identity", "_owner", "is_self", "name")

    def __init__(self, owner: Owner) -> None:
        self._owner = owner
        self.name, self._identity, self.is_self = owner.identify()

    def _as_owner(self) -> Owner:
        return self._owner

    @property
    def state(self) -> str:
        """'idle', 'connecting', 'connected', 'lost' (the next post redials) or 'removed'."""
        return self._owner.describe()[0]

    @property
    def transport(self) -> str | None:
        """The transport in use, while connected."""
        return self._owner.describe()[1]

    @property
    def address(self) -> str | None:
        """Where the link leads, while connected."""
        return self._owner.describe()[2] or None

    @property
    def explanation(self) -> str:
        """Why faster transports were not used, or why the link was lost."""
        return self._owner.describe()[3]

    def notify(self, message: Message) -> None:
        """Send a notification and move on. If the link fails first, that is logged and counted."""
        if _exit.is_pool_worker:
            self._notify_once_linked(message)
        else:
            self._owner.notify(message)

    def _notify_once_linked(self, message: Message) -> None:
        """A Pool kills its workers as soon as it has their results, so no dial may be left over."""
        if self.state != "connected":
            try:  # noqa: SIM105 - contextlib is slow to import
                self.ping(_LINGER_TIME).wait()
            except TowlineError:
                pass
        self.deliver(message)  # which, unlike notify(), is never held back for a batch

    def deliver(self, message: Message) -> Transfer:
        """Send a notification. The transfer succeeds once the peer has queued it."""
        return self._owner.deliver(message)

    def ping(self, deadline: float | None = None) -> Transfer:
        """Dial if need be, and make one round trip."""
        agent = self._owner.agent
        return agent.read(self.blocks_at(0, 0), agent.blocks_at(0, 0), deadline=deadline)

    def remove(self) -> None:
        """Forget the peer. Running transfers finish; its regions and blocks are then useless."""
        self._owner.remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Peer) and other._identity == self._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        try:
            state, transport, _, _ = self._owner.describe()
        except ClosedError:
            state, transport = "of a closed agent", None
        return f"<Peer {self.name!r} {state}{f' over {transport}' if transport else ''}>"
