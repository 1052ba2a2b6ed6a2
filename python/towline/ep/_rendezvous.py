"""How ranks learn each other's contacts: from a torch store, from etcd, or from the caller."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from time import monotonic
from typing import Any

from towline._agent import Agent
from towline._directory import Directory
from towline._errors import InvalidError, StaleError, UnreachableError
from towline._peer import Peer

Meeting = Any  # a store, a Directory, or a mapping of ranks to contacts
Peers = dict[int, Peer | None]

_LABEL = "ep"


def agent_name(rank: int) -> str:
    return f"rank-{rank}"


def _load(load: Callable[..., Peer], source: object, *rest: object) -> Peer | None:
    """A contact or an entry may be a dead rank's. Its successor then finds us instead."""
    try:
        return None if source is None else load(source, *rest)
    except StaleError:
        return None


def _key(rank: int) -> str:
    return f"towline/ep/{rank}"


@contextmanager
def find(
    agent: Agent, own: int, ranks: list[int], meeting: Meeting, timeout: float
) -> Iterator[Peers]:
    """Gives the ranks' agents. Ours stays published until the `with` block ends."""
    if isinstance(meeting, Mapping):
        yield {rank: _load(agent.connect, meeting.get(rank)) for rank in ranks}
    elif isinstance(meeting, Directory):
        until = monotonic() + timeout
        meeting.publish([], _LABEL, timeout)
        left = (max(until - monotonic(), 0) for _ in ranks)
        yield {rank: _load(meeting.fetch, agent_name(rank), _LABEL, next(left)) for rank in ranks}
    elif hasattr(meeting, "multi_get"):
        keys = list(map(_key, ranks))
        meeting.set(_key(own), agent.metadata([]))
        try:
            try:
                # To torch, a timeout of 0 is none at all.
                meeting.wait(keys, timedelta(seconds=max(timeout, 0.001)))
            except RuntimeError as error:
                problem = f"not all of ranks {ranks} came to the store within {timeout:g} s"
                raise UnreachableError(f"{problem}: {error}") from error
            contacts = map(bytes, meeting.multi_get(keys))
            yield {rank: _load(agent.connect, next(contacts)) for rank in ranks}
        finally:
            meeting.delete_key(_key(own))
    else:
        raise InvalidError(
            f"ranks meet through a store, a Directory or a mapping of contacts, not {meeting!r}"
        )
