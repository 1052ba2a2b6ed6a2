"""NIXL's settings: each is a variable, or else a key of its TOML file."""

import os
import tomllib
from pathlib import Path
from typing import Any

SYSTEM_FILE = Path("/etc/nixl.cfg")


def _read_file() -> dict[str, Any]:
    if named := os.environ.get("NIXL_CONFIG_FILE", "").strip():
        path = Path(named)
    else:
        usual = Path(os.path.expanduser("~/.nixl.cfg")), SYSTEM_FILE
        if (found := next(filter(os.path.exists, usual), None)) is None:
            return {}
        path = found
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise RuntimeError(f"cannot read NIXL's TOML file {path}: {error}") from None


def setting(name: str) -> str:
    """Empty if it is not set."""
    if given := os.environ.get(name, "").strip():
        return given
    value = _read_file().get(name, "")
    if isinstance(value, list):
        return ",".join(map(str, value))
    return str(value).strip()
