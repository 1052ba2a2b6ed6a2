"""Loggers under "nixl", at the level that NIXL_LOG_LEVEL names."""

import logging
import os
from typing import Any

__all__ = ["LOGGING_CONFIG", "get_logger", "set_log_level_by_env", "setup_logging"]

_FORMAT = "%(asctime)s nixl (Towline) %(levelname)s %(message)s"
_LEVELS = logging.getLevelNamesMapping() | {"TRACE": logging.DEBUG}

# What setup_logging() amounts to. It is not applied with dictConfig(), which would close the
# application's own handlers.
LOGGING_CONFIG: dict[str, Any] = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"nixl": {"format": _FORMAT}},
    "handlers": {"nixl": {"class": "logging.StreamHandler", "formatter": "nixl"}},
    "loggers": {"nixl": {"handlers": ["nixl"], "level": "INFO", "propagate": False}},
}


def set_log_level_by_env(nixl_logger: logging.Logger) -> None:
    """Apply NIXL_LOG_LEVEL to the logger, if it is set."""
    name = os.environ.get("NIXL_LOG_LEVEL", "").strip().upper()
    if name in _LEVELS:
        nixl_logger.setLevel(_LEVELS[name])
    elif name:
        nixl_logger.warning("NIXL_LOG_LEVEL=%s is none of %s", name, ", ".join(_LEVELS))


def setup_logging() -> None:
    """Send the "nixl" logger to standard error, unless it has a handler already."""
    root = logging.getLogger("nixl")
    if root.handlers:
        return
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(_FORMAT))
    root.addHandler(handler)
    root.setLevel(logging.INFO)
    root.propagate = False
    set_log_level_by_env(root)


def get_logger(name: str) -> logging.Logger:
    """The logger "nixl.<name>"."""
    setup_logging()
    return logging.getLogger(f"nixl.{name}")
