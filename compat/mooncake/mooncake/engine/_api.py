"""The calls of Mooncake's TransferEngine. A failure is a return value, and a line in the log."""

import ctypes
import functools
import itertools
import mmap
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple, NoReturn, ParamSpec

import towline
from mooncake.engine import _settings
from mooncake.engine._batch import Batch, Request
from mooncake.engine._memory import Memory
from mooncake.engine._peers import Peers
from mooncake.engine._types import (
    FAILED,
    TIMED_OUT,
    CodedError,
    Integers,
    TransferNotify,
    TransferOpcode,
    column,
    logger,
)

Arguments = ParamSpec("Arguments")
Call = Callable[Arguments, int]
_READ, _WRITE = TransferOpcode.Read, TransferOpcode.Write


def _on_failure(result: int) -> Callable[[Call[Arguments]], Call[Arguments]]:
    """Logs a call's failure, and returns `result`; FAILED gives way to a more exact code."""

    def decorate(call: Call[Arguments]) -> Call[Arguments]:
        @functools.wraps(call)
        def guarded(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> int:
            try:
                return call(*arguments, **keywords)
            except (CodedError, towline.TowlineError) as error:
                logger.error("%s failed: %s", call.__name__, error)
                return error.code if result == FAILED and isinstance(error, CodedError) else result

        return guarded

    return decorate


def _with_opcode(call: Callable[..., int], opcode: TransferOpcode) -> Callable[..., int]:
    """Makes a method such as batch_transfer_sync_read, with Mooncake's parameter names."""

    def method(
        self: object,
        target_hostname: str,
        buffers: Integers,
        peer_buffer_addresses: Integers,
        lengths: Integers,
        transport_hint: str = "",
    ) -> int:
        return call(self, target_hostname, buffers, peer_buffer_addresses, lengths, opcode)

    return method


def _address_of(buffer: mmap.mmap | bytearray) -> int:
    return ctypes.addressof((ctypes.c_char * 0).from_buffer(buffer))


class _State(NamedTuple):
    agent: towline.Agent
    memory: Memory
    peers: Peers
    port: int


class TransferEngine:
    """Every call is thread-safe. `protocol`, `location` and `transport_hint` are ignored."""

    def __init__(self) -> None:
        self._timeout = _settings.transfer_timeout()
        self._initialized: _State | None = None
        self._batches: dict[int, Batch] = {}
        self._batch_ids = itertools.count(1)  # 0 means failure

    @property
    def _state(self) -> _State:
        if self._initialized is None:
            raise CodedError(FAILED, "the engine has not started; call initialize() first")
        return self._initialized

    @_on_failure(FAILED)
    def initialize(
        self, local_hostname: str, metadata_server: str, protocol: str, device_name: str | None
    ) -> int:
        if metadata_server != "P2PHANDSHAKE":
            raise CodedError(FAILED, 'Towline uses no metadata server; give "P2PHANDSHAKE"')
        with ExitStack() as undo:
            agent = undo.enter_context(_settings.open_agent(device_name or "", self._timeout))
            if self._initialized:
                self._initialized.agent.close()
            port = _settings.listen(agent, local_hostname)
            self._initialized = _State(agent, Memory(agent), Peers(agent, self._timeout), port)
            undo.pop_all()
        return 0

    def initialize_ext(
        self,
        local_hostname: str,
        metadata_server: str,
        protocol: str,
        device_name: str | None,
        metadata_type: str,
    ) -> int:
        return self.initialize(local_hostname, metadata_server, protocol, device_name)

    @_on_failure(FAILED)
    def get_rpc_port(self) -> int:
        return self._state.port

    @_on_failure(FAILED)
    def send_probe(self, peer_server_name: str) -> int:
        self._state.peers.fetch(peer_server_name).ping(self._timeout).wait()
        return 0

    def warmup_efa_segment(self, segment_name: str) -> int:
        return self.send_probe(segment_name)

    @_on_failure(0)
    def get_first_buffer_address(self, segment_name: str) -> int:
        regions = self._state.peers.fetch(segment_name).regions
        return regions[0].address if regions else 0

    def get_notifies(self) -> list[TransferNotify]:
        arrived = self._initialized.agent.notifications() if self._initialized else []
        return list(filter(None, (TransferNotify._decode(each.message) for each in arrived)))

    def get_engine(self) -> NoReturn:
        raise NotImplementedError(
            "Towline has no C++ engine to share with Mooncake Store or mooncake.pg; "
            "install Mooncake's own package for those"
        )

    get_engine_ptr = get_engine

    def register_memory(self, buffer_addr: int, capacity: int, location: str = "*") -> int:
        return self.batch_register_memory([buffer_addr], [capacity])

    def unregister_memory(self, buffer_addr: int) -> int:
        return self.batch_unregister_memory([buffer_addr])

    @_on_failure(FAILED)
    def batch_register_memory(
        self, buffer_addresses: Integers, capacities: Integers, location: str = "*"
    ) -> int:
        self._state.memory.register(column(buffer_addresses), column(capacities))
        return 0

    @_on_failure(FAILED)
    def batch_unregister_memory(self, buffer_addresses: Integers) -> int:
        self._state.memory.unregister(column(buffer_addresses))
        return 0

    @_on_failure(0)
    def allocate_managed_buffer(self, length: int) -> int:
        size = max(column([length])[0], 1)
        try:
            buffer = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        except (OSError, OverflowError) as error:
            raise CodedError(FAILED, f"cannot allocate {size} bytes: {error}") from None
        address = _address_of(buffer)
        self._state.memory.register(column([address]), column([size]), keep=buffer)
        return address

    def free_managed_buffer(self, buffer_addr: int, length: int) -> int:
        return self.unregister_memory(buffer_addr)  # the region holds the only reference

    def _copy(self, source: int, destination: int, length: int) -> None:
        """Unlike memcpy(), this refuses a wild address, and reaches GPU memory."""
        with ExitStack() as cleanup:
            out_of, into = (
                self._state.memory.blocks(column([address]), column([length]), cleanup)
                for address in (source, destination)
            )
            cleanup.enter_context(self._state.agent.copy(out_of, into)).wait()

    @_on_failure(FAILED)
    def write_bytes_to_buffer(self, dest_address: int, user_data: bytes | str, length: int) -> int:
        data = bytearray(user_data.encode() if isinstance(user_data, str) else user_data)
        if length > len(data):
            raise CodedError(FAILED, f"cannot write {length} bytes out of {len(data)}")
        self._copy(_address_of(data), dest_address, length)
        return 0

    def read_bytes_from_buffer(self, source_address: int, length: int) -> bytes:
        data = bytearray(length)
        try:
            self._copy(source_address, _address_of(data), length)
        except (CodedError, towline.TowlineError) as error:  # no return value can mean failure
            raise RuntimeError(f"cannot read the buffer: {error}") from None
        return bytes(data)

    def _start(
        self,
        target: str,
        columns: tuple[Integers, Integers, Integers],
        opcode: TransferOpcode,
        notify: TransferNotify | None = None,
    ) -> Batch:
        if not isinstance(opcode, TransferOpcode):
            raise TypeError(f"{opcode!r} is no TransferOpcode")
        local, remote, sizes = map(column, columns)
        notification = None if notify is None else notify._encode()
        request = Request(target, local, remote, sizes, opcode is _WRITE, notification)
        agent, memory, peers, _ = self._state
        return Batch(agent, memory, peers, self._timeout, request)

    @_on_failure(FAILED)
    def batch_transfer_sync(
        self,
        target_hostname: str,
        buffers: Integers,
        peer_buffer_addresses: Integers,
        lengths: Integers,
        opcode: TransferOpcode,
        notify: TransferNotify | None = None,
        transport_hint: str = "",
    ) -> int:
        columns = buffers, peer_buffer_addresses, lengths
        self._start(target_hostname, columns, opcode, notify).advance(waits=True)
        return 0

    @_on_failure(0)
    def batch_transfer_async(
        self,
        target_hostname: str,
        buffers: Integers,
        peer_buffer_addresses: Integers,
        lengths: Integers,
        opcode: TransferOpcode,
        transport_hint: str = "",
    ) -> int:
        batch_id, columns = next(self._batch_ids), (buffers, peer_buffer_addresses, lengths)
        self._batches[batch_id] = self._start(target_hostname, columns, opcode)
        return batch_id

    def _check(self, batch_id: int, waits: bool) -> int:
        if (batch := self._batches.get(batch_id)) is None:
            logger.error("there is no batch %r; an id is freed once its end is reported", batch_id)
            return FAILED
        try:
            status = int(batch.advance(waits))
        except (CodedError, towline.TowlineError) as error:
            logger.error("batch %d failed: %s", batch_id, error)
            is_late = isinstance(error, towline.DeadlineError | towline.StalledError)
            status = TIMED_OUT if is_late else FAILED
        if status:
            self._batches.pop(batch_id, None)
        return status

    def transfer_check_status(self, batch_id: int) -> int:
        """0 while the batch runs; then 1 for success, -1 for failure or -2 for a timeout."""
        return self._check(batch_id, waits=False)

    def get_batch_transfer_status(self, batch_ids: Integers) -> int:
        """Waits for the batches, and frees their ids. The first failure cancels the rest."""
        ids = dict.fromkeys(column(batch_ids))
        try:
            return 0 if all(self._check(each, waits=True) == 1 for each in ids) else FAILED
        finally:
            for each in ids:
                if batch := self._batches.pop(each, None):
                    batch.cancel()

    def transfer_sync(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        opcode: TransferOpcode,
        notify: TransferNotify | None = None,
        transport_hint: str = "",
    ) -> int:
        columns = [buffer], [peer_buffer_address], [length]
        return self.batch_transfer_sync(target_hostname, *columns, opcode, notify)

    def transfer_sync_read(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        transport_hint: str = "",
    ) -> int:
        return self.transfer_sync(target_hostname, buffer, peer_buffer_address, length, _READ)

    def transfer_sync_write(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        transport_hint: str = "",
    ) -> int:
        return self.transfer_sync(target_hostname, buffer, peer_buffer_address, length, _WRITE)

    def transfer_submit_write(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        transport_hint: str = "",
    ) -> int:
        columns = [buffer], [peer_buffer_address], [length]
        return self.batch_transfer_async(target_hostname, *columns, _WRITE)

    batch_transfer_sync_read = _with_opcode(batch_transfer_sync, _READ)
    batch_transfer_sync_write = _with_opcode(batch_transfer_sync, _WRITE)
    batch_transfer_async_read = _with_opcode(batch_transfer_async, _READ)
    batch_transfer_async_write = _with_opcode(batch_transfer_async, _WRITE)
