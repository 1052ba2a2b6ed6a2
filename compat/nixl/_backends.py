"""The backends that an agent can create, and which of them serves a list."""

from collections.abc import Iterable

from nixl._enums import nixl_mem_t
from nixl._errors import nixlNotFoundError, nixlNotSupportedError
from nixl._handles import Backend
from nixl._storage import STORES, Storage

# Either of the first two stands for the best transport to each peer, which on EFA is libfabric.
PLUGINS = ["UCX", "LIBFABRIC", *STORES]
_ONLY_IN_NIXL = {"HF3FS"}


def describe_plugin(name: str) -> tuple[dict[str, str], list[str]]:
    """The backend's default parameters and memory types."""
    if name in STORES:
        return {}, ["DRAM_SEG", "VRAM_SEG", STORES[name][1].name]
    if name in PLUGINS:
        return {"device_list": ""}, ["DRAM_SEG", "VRAM_SEG"]
    kind = nixlNotSupportedError if name in _ONLY_IN_NIXL else nixlNotFoundError
    raise kind.because(f"Towline has no backend {name!r}; it has {', '.join(PLUGINS)}")


def storage_for(mem_type: nixl_mem_t, backends: Iterable[Backend]) -> tuple[Backend, Storage]:
    """The first of these backends that has the memory type."""
    for backend in backends:
        if backend.storage and backend.storage.mem_type == mem_type:
            return backend, backend.storage
    if names := [name for name, (_, its_type, _) in STORES.items() if its_type == mem_type]:
        raise nixlNotFoundError.because(f"{mem_type.name} needs the backend {' or '.join(names)}")
    raise nixlNotFoundError.because(f"this version of Towline has no {mem_type.name}")
