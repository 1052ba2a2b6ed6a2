"""Local memory: Mooncake's registrations, and temporary ones for unregistered buffers."""

import threading
from bisect import bisect_left, bisect_right, insort
from contextlib import ExitStack, suppress

import towline
from mooncake.engine._types import FAILED, NOT_REGISTERED, OVERLAPPED, CodedError, Column


class Memory:
    def __init__(self, agent: towline.Agent) -> None:
        self._agent = agent
        self._lock = threading.Lock()
        self._regions: dict[int, towline.Region] = {}  # by address; no two overlap
        self._starts: list[int] = []  # the keys of _regions, sorted
        self._temporaries_begun = self._temporaries_ended = 0  # batches with temporary regions
        self._last_gpu: int | None = None

    def _register_any_kind(
        self, address: int, size: int, lease_only: bool = False, keep: object = None
    ) -> towline.Region:
        """Mooncake's callers do not say what memory is, and Towline refuses a wrong kind."""

        def register(gpu: int | str | None = None, read_only: bool = False) -> towline.Region:
            return self._agent.register_address(
                address,
                size,
                gpu=gpu,  # type: ignore[arg-type]
                read_only=read_only,
                lease_only=lease_only,
                keep=keep,
            )

        if self._last_gpu is not None:  # "any" costs a pass over all regions
            with suppress(towline.TowlineError):
                return register(self._last_gpu)
        try:
            return register()
        except towline.TowlineError as error:
            as_host = str(error)
        with suppress(towline.TowlineError):
            return register(read_only=True)
        try:
            region = register("any")
        except towline.TowlineError as error:
            raise CodedError(FAILED, f"{as_host}; as GPU memory: {error}") from None
        self._last_gpu = region.gpu
        return region

    def _end_of_region_before(self, position: int) -> int:
        if not position:
            return 0
        region = self._regions[self._starts[position - 1]]
        return region.address + region.nbytes

    def register(self, addresses: Column, sizes: Column, keep: object = None) -> None:
        """Registers all of the ranges, or none."""
        if len(addresses) != len(sizes):
            raise CodedError(FAILED, f"there are {len(addresses)} addresses and {len(sizes)} sizes")
        with self._lock, ExitStack() as undo:
            for address, size in zip(addresses, sizes, strict=True):
                if not size:
                    raise CodedError(FAILED, f"the range at {address:#x} has no bytes")
                if self._end_of_region_before(bisect_left(self._starts, address + size)) > address:
                    raise CodedError(
                        OVERLAPPED, f"{size} bytes at {address:#x} overlap a registered range"
                    )
                self._regions[address] = self._register_any_kind(address, size, keep=keep)
                insort(self._starts, address)
                undo.callback(self._deregister, address)
            undo.pop_all()

    def _deregister(self, address: int) -> None:
        self._regions[address].deregister()  # first, so that a busy region can be tried again
        del self._starts[bisect_left(self._starts, address)], self._regions[address]

    def unregister(self, addresses: Column) -> None:
        """Goes on past a failure, because the caller may free every range next."""
        failure: Exception | None = None
        with self._lock:
            for address in addresses:
                try:
                    self._deregister(address)
                except KeyError:
                    message = f"no registered range starts at {address:#x}"
                    failure = failure or CodedError(NOT_REGISTERED, message)
                except towline.TowlineError as error:
                    failure = error
        if failure:
            raise failure

    def blocks(self, addresses: Column, sizes: Column, cleanup: ExitStack) -> towline.Blocks:
        """Unregistered buffers are registered until `cleanup` closes, out of every peer's reach."""
        # The fast path needs every region to be lasting: another batch's temporary region could
        # cover these buffers, and be deregistered while they are in use.
        if (ended := self._temporaries_ended) == self._temporaries_begun:
            with suppress(towline.RangeError):
                blocks = self._agent.blocks_at(addresses, sizes)
                if self._temporaries_begun == ended:
                    return blocks
        with self._lock:
            uncovered = {
                (address, size)
                for address, size in zip(addresses, sizes, strict=True)
                if size
                and self._end_of_region_before(bisect_right(self._starts, address)) < address + size
            }
            if uncovered:
                self._temporaries_begun += 1
                cleanup.callback(self._end_temporaries)
            for address, size in uncovered:
                cleanup.enter_context(self._register_any_kind(address, size, lease_only=True))
            return self._agent.blocks_at(addresses, sizes)

    def _end_temporaries(self) -> None:
        with self._lock:
            self._temporaries_ended += 1
