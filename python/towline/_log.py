"""The library's log, through `logging`."""

from __future__ import annotations

import atexit
import sys

from towline import _native

_LEVELS = (0, 40, 30, 20, 10)  # logging's numbers, by the library's


def use_logging(enabled: bool = True) -> None:
    """Send every agent's log to the logger "towline", or with False, to standard error again.

    Each agent's `log` option still sets its level. A record has the agent's name as `agent`.
    """
    import logging  # noqa: F401 - before the handler below, which then runs before logging's own

    # No thread may enter an interpreter that is ending, so later lines go to standard error.
    atexit.unregister(_native.forward_log)
    if enabled:
        atexit.register(_native.forward_log, False)
    _native.forward_log(bool(enabled))


def emit(level: int, agent: str, message: str) -> None:
    """Called by the extension, on the log's thread."""
    logger = sys.modules["logging"].getLogger("towline")
    logger.log(_LEVELS[level], "%s: %s", agent, message, extra={"agent": agent})
