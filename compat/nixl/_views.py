"""NIXL's memory views. The handle is a `tl_device_view *`, which nixl_device.cuh takes."""

import sys
from collections.abc import Callable

import towline
from nixl._descs import nixlRemoteDList, nixlXferDList
from nixl._enums import nixl_mem_t
from nixl._errors import logger, nixlNotFoundError, nixlNotSupportedError

NULL_AGENT = "NULL_AGENT"


def _gpu_for(engine: towline.Agent, descs: nixlXferDList | nixlRemoteDList) -> int:
    """NIXL takes the thread's current device."""
    own = [region for region in engine.regions if region.gpu is not None]
    if isinstance(descs, nixlXferDList):
        own = [region for region in own if 0 <= descs[0][0] - region.address < region.nbytes]
    elif (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        return int(torch.cuda.current_device())
    return (own[0].gpu or 0) if own else 0


def make_view(
    engine: towline.Agent,
    descs: nixlXferDList | nixlRemoteDList,
    find_peer: Callable[[str], towline.Peer],
) -> towline.View:
    if descs.getType() != nixl_mem_t.VRAM_SEG:
        raise nixlNotSupportedError.because("a memory view is of VRAM")
    parts: list[towline.Blocks | None] = []
    for index in range(descs.descCount()):
        address, length, _, *name = descs[index]
        if name == [NULL_AGENT]:
            parts.append(None)
        else:
            parts.append((find_peer(name[0]) if name else engine).blocks_at(address, length))
    if not any(parts):
        raise nixlNotFoundError.because("the list has no descriptor of any agent")
    view = engine.view(parts, _gpu_for(engine, descs))
    if view.proxied:
        logger.info("%s", view.explanation)
    return view
