"""Hatchling's hooks, which make the distribution claim the version in TOWLINE_NIXL_VERSION."""

import os
import re
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface

DEFAULT_VERSION = "1.5.2"
VARIABLE = "TOWLINE_NIXL_VERSION"


class VersionHook(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        version = os.environ.get(VARIABLE, "").strip() or DEFAULT_VERSION
        if not re.fullmatch(r"[0-9]+(\.[0-9]+)+(rc[0-9]+)?(\.post[0-9]+)?", version):
            raise ValueError(f"{VARIABLE} is {version!r}; give a release of NIXL, such as 1.3.2")
        # The local part lets pins on NIXL's own version match.
        metadata["version"] = f"{version}+towline"


class StampHook(BuildHookInterface):  # type: ignore[type-arg]
    """Makes `nixl.__version__` in the wheel agree with the distribution's version."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._folder = tempfile.TemporaryDirectory()
        if version == "editable":  # the copy would hide the checkout's package
            return
        source = Path(self.root, "nixl/__init__.py").read_text()
        line = f'__version__ = "{self.metadata.version}"'
        stamped = Path(self._folder.name, "__init__.py")
        stamped.write_text(re.sub(r"(?m)^__version__ = .*", line, source))
        build_data["force_include"][str(stamped)] = "nixl/__init__.py"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._folder.cleanup()
