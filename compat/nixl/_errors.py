"""NIXL's exceptions. Their text is only the status name, which clients match; the cause is logged,
and attached as a note."""

import logging
from typing import ClassVar

import towline
from nixl.logging import get_logger
from towline._errors import _type_for

logger = get_logger("towline")


class _Error(Exception):
    status: ClassVar[str]

    @classmethod
    def because(cls, cause: object) -> "_Error":
        logger.error("%s: %s", cls.status, cause)
        kind = _PAST_A_LIMIT.get(cls, cls) if isinstance(cause, towline.LimitError) else cls
        error = kind(cls.status)
        error.add_note(str(cause))
        return error


class nixlNotPostedError(_Error):
    status = "NIXL_ERR_NOT_POSTED"


class nixlInvalidParamError(_Error):
    status = "NIXL_ERR_INVALID_PARAM"


class nixlBackendError(_Error):
    status = "NIXL_ERR_BACKEND"


class nixlNotFoundError(_Error):
    status = "NIXL_ERR_NOT_FOUND"


class nixlMismatchError(_Error):
    status = "NIXL_ERR_MISMATCH"


class nixlNotAllowedError(_Error):
    status = "NIXL_ERR_NOT_ALLOWED"


class nixlRepostActiveError(_Error):
    status = "NIXL_ERR_REPOST_ACTIVE"


class nixlUnknownError(_Error):
    status = "NIXL_ERR_UNKNOWN"


class nixlNotSupportedError(_Error):
    status = "NIXL_ERR_NOT_SUPPORTED"


class nixlRemoteDisconnectError(_Error):
    status = "NIXL_ERR_REMOTE_DISCONNECT"


class nixlCancelledError(_Error):
    status = "NIXL_ERR_CANCELED"


class nixlNoTelemetryError(_Error):
    status = "NIXL_ERR_NO_TELEMETRY"


class _BackendLimitError(nixlBackendError, towline.LimitError):
    pass


class _ParameterLimitError(nixlInvalidParamError, towline.LimitError):
    pass


# NIXL has no status for a limit, so the error is a towline.LimitError too.
_PAST_A_LIMIT: dict[type[_Error], type[_Error]] = {
    nixlBackendError: _BackendLimitError,
    nixlInvalidParamError: _ParameterLimitError,
}

_BY_STATUS = {kind.status: kind for kind in _Error.__subclasses__()}
_LEVELS = (0, logging.ERROR, logging.WARNING, logging.INFO, logging.DEBUG)  # by the core's


def error_for(status: str, message: str, cause: str | None) -> BaseException:
    """Called by the extension: the exception for NIXL's status, and for Towline's if it has one."""
    if status == nixlUnknownError.status:  # NIXL's own failure to read a setting is no status
        return RuntimeError(message)
    ours = _type_for(cause)(message) if cause else message
    return ours if isinstance(ours, SystemExit) else _BY_STATUS[status].because(ours)


def argument_error(error: Exception) -> Exception:
    """For what the extension has refused before the core saw it."""
    if isinstance(error, _Error):
        return error
    if isinstance(error, towline.NotFoundError):
        return nixlNotFoundError.because(error)
    is_limit = isinstance(error, towline.LimitError)
    return (nixlBackendError if is_limit else nixlInvalidParamError).because(error)


def emit(level: int, message: str) -> None:
    """Called by the extension, for a line of the core's log."""
    logger.log(_LEVELS[level], "%s", message)
