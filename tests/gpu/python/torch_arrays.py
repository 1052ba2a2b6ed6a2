"""See arrays.py. Only late_fill() and Matmuls leave work running on a GPU."""

from contextlib import contextmanager

import torch


def gpu_count():
    return torch.cuda.device_count()


def has_peer_access(first, second):
    return first == second or torch.cuda.can_device_access_peer(first, second)


def synchronize(tensor):
    if tensor.is_cuda:
        torch.cuda.synchronize(tensor.device)


def upload(data, into=None, gpu=0):
    host = torch.frombuffer(bytearray(data), dtype=torch.uint8)
    tensor = host.cuda(gpu) if into is None else into.copy_(host)
    synchronize(tensor)
    return tensor


def download(tensor):
    data = bytearray(tensor.nbytes)
    torch.frombuffer(data, dtype=torch.uint8).copy_(tensor)
    return data


def random_bytes(size, seed, gpu=0):
    device = f"cuda:{gpu}"
    generator = torch.Generator(device).manual_seed(seed)
    tensor = torch.randint(256, (size,), generator=generator, dtype=torch.uint8, device=device)
    synchronize(tensor)
    return tensor


def pinned_copy(tensor):
    return torch.empty(len(tensor), dtype=torch.uint8, pin_memory=True).copy_(tensor)


def as_words(tensor):
    return tensor.view(torch.int64)


def new_stream():
    return torch.cuda.Stream()


@contextmanager
def late_fill(tensor, data, stream):
    """The stream, or the current one, fills the tensor, but not while the body runs."""
    source = upload(data)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(1 << 30)  # clock cycles: over half a second
        tensor.copy_(source, non_blocking=True)
    yield
    torch.cuda.synchronize()


def copy_seconds(destination, source):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    destination.copy_(source)
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


class Matmuls:
    """A run of matrix products on GPU 0, which the caller does not wait for."""

    description = "8192 x 8192 x 8192 in bf16"

    def __init__(self):
        self._matrices = torch.randn(3, 8192, 8192, dtype=torch.bfloat16, device="cuda").unbind()
        self._start, self._end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def start(self, count):
        left, right, product = self._matrices
        self._start.record()
        for _ in range(count):
            torch.matmul(left, right, out=product)
        self._end.record()

    def is_running(self):
        return not self._end.query()

    def seconds(self):
        """Waits for the run's end."""
        self._end.synchronize()
        return self._start.elapsed_time(self._end) / 1e3
