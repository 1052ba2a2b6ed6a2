"""One exception for each of the library's statuses, each also the built-in that fits it."""

from _thread import get_ident


class TowlineError(Exception):
    """The base of every error that Towline raises."""


class InvalidError(TowlineError, ValueError):
    """A bad argument or option."""


class MetadataError(TowlineError, ValueError):
    """Damaged or foreign metadata, or such a ticket."""


class RangeError(TowlineError, IndexError):
    """Outside registered memory, or an index out of range."""


class NotFoundError(TowlineError, KeyError):
    """No such region, or the peer was removed."""

    def __str__(self) -> str:
        return Exception.__str__(self)  # KeyError would put it in quotes


class DeniedError(TowlineError, PermissionError):
    """A wrong token or secret, an untrusted listener, or a write to read-only memory."""


class StaleError(TowlineError):
    """The region was deregistered, or the peer has restarted."""


class LeaseEndedError(StaleError):
    """The lease has expired, was revoked or is used up."""


class BusyError(TowlineError):
    """The transfer is still running, or a peer still has the GPU memory mapped."""


class LimitError(TowlineError):
    """Past a stated limit."""


class UnsupportedError(TowlineError):
    """Not available on this machine, or in this version."""


class ClosedError(TowlineError):
    """The agent is closed, or belongs to the parent process."""


class OutOfMemoryError(TowlineError, MemoryError):
    """An allocation failed."""


class SystemCallError(TowlineError, OSError):
    """A system call failed."""


class StorageError(TowlineError, OSError):
    """A file, a disk or an object store failed."""


class LinkError(TowlineError, ConnectionError):
    """The base of the errors that a dead, frozen or unreachable peer causes."""


class UnreachableError(LinkError):
    """No allowed transport reaches the peer."""


class DisconnectedError(LinkError):
    """The link was lost."""


class StalledError(LinkError):
    """The peer made no progress for `stall_timeout`."""


class ProtocolError(LinkError):
    """The peer broke the protocol."""


class OutcomeUnknownError(LinkError):
    """The data landed, but the link was lost; the notification came once or not at all."""


class TransferCancelledError(TowlineError):
    """The transfer was cancelled."""


class DeadlineError(TowlineError, TimeoutError):
    """The transfer's own deadline passed, which ended it."""


class WaitTimeoutError(TowlineError, TimeoutError):
    """A wait's timeout passed. The transfer is still running."""


_BY_STATUS: dict[str, type[TowlineError]] = {
    "pending": WaitTimeoutError,
    "invalid": InvalidError,
    "no_memory": OutOfMemoryError,
    "system": SystemCallError,
    "limit": LimitError,
    "unsupported": UnsupportedError,
    "not_found": NotFoundError,
    "range": RangeError,
    "denied": DeniedError,
    "stale": StaleError,
    "metadata": MetadataError,
    "busy": BusyError,
    "unreachable": UnreachableError,
    "disconnected": DisconnectedError,
    "stalled": StalledError,
    "deadline": DeadlineError,
    "cancelled": TransferCancelledError,
    "outcome_unknown": OutcomeUnknownError,
    "protocol": ProtocolError,
    "closed": ClosedError,
    "io": StorageError,
    "lease_ended": LeaseEndedError,
}


_exiting_thread: int | None = None


def begin_exit() -> None:
    """From now on, a daemon thread whose call fails ends quietly, as it was about to anyway."""
    global _exiting_thread
    _exiting_thread = get_ident()


def type_for(status: str) -> type[BaseException]:
    """Called by the extension: the exception for the name of a status."""
    if _exiting_thread not in (None, get_ident()):
        return SystemExit
    return _BY_STATUS[status]
