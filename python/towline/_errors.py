"""One exception for each of the library's statuses, each also the built-in that fits it."""

import _thread

_BY_STATUS: dict[str, type[Exception]] = {}


class TowlineError(Exception):
    """The base of every error that Towline raises."""

    def __init_subclass__(cls, status: str | None = None) -> None:
        if status:
            _BY_STATUS[status] = cls


class InvalidError(TowlineError, ValueError, status="invalid"):
    """A bad argument or option."""


class MetadataError(TowlineError, ValueError, status="metadata"):
    """Damaged or foreign metadata, or such a ticket."""


class RangeError(TowlineError, IndexError, status="range"):
    """Outside registered memory, or an index out of range."""


class NotFoundError(TowlineError, KeyError, status="not_found"):
    """No such region, or the peer was removed."""

    def __str__(self) -> str:
        return Exception.__str__(self)  # KeyError would put it in quotes


class DeniedError(TowlineError, PermissionError, status="denied"):
    """A wrong token or secret, an untrusted listener, or a write to read-only memory."""


class StaleError(TowlineError, status="stale"):
    """The region was deregistered, or the peer has restarted."""


class LeaseEndedError(StaleError, status="lease_ended"):
    """The lease has expired, was revoked or is used up."""


class BusyError(TowlineError, status="busy"):
    """The transfer is still running, or a peer still has the GPU memory mapped."""


class LimitError(TowlineError, status="limit"):
    """Past a stated limit."""


class UnsupportedError(TowlineError, status="unsupported"):
    """Not available on this machine, or in this version."""


class ClosedError(TowlineError, status="closed"):
    """The agent is closed, or belongs to the parent process."""


class OutOfMemoryError(TowlineError, MemoryError, status="no_memory"):
    """An allocation failed."""


class SystemCallError(TowlineError, OSError, status="system"):
    """A system call failed."""


class StorageError(TowlineError, OSError, status="io"):
    """A file, a disk or an object store failed."""


class LinkError(TowlineError, ConnectionError):
    """The base of the errors that a dead, frozen or unreachable peer causes."""


class UnreachableError(LinkError, status="unreachable"):
    """No allowed transport reaches the peer."""


class DisconnectedError(LinkError, status="disconnected"):
    """The link was lost."""


class StalledError(LinkError, status="stalled"):
    """The peer made no progress for `stall_timeout`."""


class ProtocolError(LinkError, status="protocol"):
    """The peer broke the protocol."""


class OutcomeUnknownError(LinkError, status="outcome_unknown"):
    """The data landed, but the link was lost; the notification came once or not at all."""


class TransferCancelledError(TowlineError, status="cancelled"):
    """The transfer was cancelled."""


class DeadlineError(TowlineError, TimeoutError, status="deadline"):
    """The transfer's own deadline passed, which ended it."""


class WaitTimeoutError(TowlineError, TimeoutError, status="pending"):
    """A wait's timeout passed. The transfer is still running."""


_exiting_thread: int | None = None


def _begin_exit() -> None:
    """From now on, a daemon thread whose call fails ends quietly, as it was about to anyway."""
    global _exiting_thread
    _exiting_thread = _thread.get_ident()


def _type_for(status: str) -> type[BaseException]:
    """Called by the extension: the exception for the name of a status."""
    if _exiting_thread not in (None, _thread.get_ident()):
        return SystemExit
    return _BY_STATUS[status]
