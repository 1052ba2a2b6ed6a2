"""The names, parameters and values that make up NIXL's API, for whichever package provides it.

Run with NVIDIA's package installed, this prints nixl_surface.json.
"""

import inspect
import json
from enum import Enum

import nixl

_PREFIXES = ("nixl", "NIXL_", "DEFAULT_", "HAVE_")
_HELPERS = ["malloc_passthru", "free_passthru", "ba_buf", "verify_transfer"]
_LOGGING = ["get_logger", "setup_logging", "set_log_level_by_env"]


def _parameters(function):
    signature = inspect.signature(function).parameters.values()
    return [
        each.name + ("" if each.default is each.empty else f"={each.default!r}")
        for each in signature
    ]


def _members(cls):
    if hasattr(cls, "__members__"):
        values = {name: member.value for name, member in cls.__members__.items()}
        return {
            name: int(value.value if isinstance(value, Enum) else value)
            for name, value in values.items()
        }
    if issubclass(cls, Exception) or cls is int:
        return {}
    is_upper_layer = cls.__name__.startswith("nixl_")
    names = [name for name in dir(cls) if name[0] != "_" or (is_upper_layer and name == "__init__")]
    return {name: _parameters(getattr(cls, name)) if is_upper_layer else None for name in names}


def surface():
    found = dict.fromkeys(name for name in _HELPERS if hasattr(nixl._utils, name))
    found |= {name: _parameters(getattr(nixl, name)) for name in _LOGGING}
    for layer in ("_api", "_bindings"):
        for name, value in vars(getattr(nixl, layer)).items():
            if not (name.startswith(_PREFIXES) or name.endswith("_SEG")) or not hasattr(nixl, name):
                continue
            found[f"{layer}.{name}"] = None
            if inspect.isclass(value):
                found |= {f"{layer}.{name}.{key}": item for key, item in _members(value).items()}
    return found


if __name__ == "__main__":
    lines = (
        f"{json.dumps(name)}: {json.dumps(value)}" for name, value in sorted(surface().items())
    )
    print("{\n" + ",\n".join(lines) + "\n}")
