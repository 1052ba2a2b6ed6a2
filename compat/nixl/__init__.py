"""NIXL's Python API on Towline. This is not NVIDIA's package, and both ends must run Towline."""

import os as _os

from nixl import _api, _bindings, _libraries, _utils, logging  # noqa: F401 - clients reach these as attributes
from nixl._api import *  # noqa: F403
from nixl._bindings import *  # type: ignore[assignment]  # noqa: F403
from nixl._utils import *  # noqa: F403
from nixl.logging import *  # noqa: F403

_libraries.load()

# Both layers have an enumeration of this name, and NIXL exports the upper one.
globals()["nixl_thread_sync_t"] = _api.nixl_thread_sync_t

# The local part lets pins on NIXL's own version match.
__version__ = "1.5.2+towline"


def get_include() -> str:
    """The folder of `nixl_device.cuh`, which also needs `towline.get_include()`."""
    return _os.path.join(_os.path.dirname(__file__), "include")
