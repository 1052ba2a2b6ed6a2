"""The name that clients import on CUDA 12. It is the same package: Towline has one build for all.

NVIDIA's nixl-cu12 installs a folder of this name. A single file shares no path with that folder, so
removing either distribution leaves the other whole.
"""

import sys

import nixl
from nixl import *  # noqa: F403
from nixl import __version__, _api, _bindings, _utils  # noqa: F401

for _name in ("_api", "_bindings", "_utils", "logging"):
    sys.modules[f"{__name__}.{_name}"] = getattr(nixl, _name)
