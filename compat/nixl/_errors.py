"""NIXL's exceptions. Their text is only the status name, which clients match; the cause is logged,
and attached as a note."""

from typing import ClassVar

import towline
from nixl.logging import get_logger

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

_COUNTERPARTS: dict[type[Exception], type[_Error]] = {
    towline.InvalidError: nixlInvalidParamError,
    towline.MetadataError: nixlMismatchError,
    towline.RangeError: nixlNotFoundError,
    towline.NotFoundError: nixlNotFoundError,
    towline.StaleError: nixlNotFoundError,
    towline.DeniedError: nixlNotAllowedError,
    towline.BusyError: nixlRepostActiveError,
    towline.UnsupportedError: nixlNotSupportedError,
    towline.LinkError: nixlRemoteDisconnectError,
    towline.TransferCancelledError: nixlCancelledError,
}


def translated(error: Exception) -> Exception:
    kinds = (theirs for ours, theirs in _COUNTERPARTS.items() if isinstance(error, ours))
    return next(kinds, nixlBackendError).because(error)
