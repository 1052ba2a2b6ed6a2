"""NIXL's native libraries, which Towline's package carries."""

import ctypes
import os

import towline
from nixl._errors import logger

FOLDER = os.path.join(os.path.dirname(towline.__file__), "plugins", "nixl")
_NAMES = ("nixl_capi", "nixl", "nixl_build", "nixl_common", "serdes")


def load() -> None:
    """Clients such as `kvbm` link these by name, and count on `import nixl` to have loaded them.

    Python's own API needs none, so it works also where they were not built or cannot load.
    """
    for name in _NAMES:
        try:
            ctypes.CDLL(os.path.join(FOLDER, f"lib{name}.so"))
        except OSError as error:
            logger.debug("native clients will not find NIXL: %s", error)
