"""The name that clients import on ROCm. It is the same package: Towline has one build for all."""

import sys

import nixl
from nixl import *  # noqa: F403
from nixl import __version__, _api, _bindings, _utils  # noqa: F401

for _name in ("_api", "_bindings", "_utils", "logging"):
    sys.modules[f"{__name__}.{_name}"] = getattr(nixl, _name)
