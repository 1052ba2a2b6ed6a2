"""See arrays.py. Each call but late_fill() returns with the GPU idle."""

from contextlib import contextmanager

import torch


def upload(data, into=None):
    host = torch.frombuffer(bytearray(data), dtype=torch.uint8)
    tensor = host.cuda() if into is None else into.copy_(host)
    torch.cuda.synchronize()
    return tensor


def download(tensor):
    data = bytearray(tensor.nbytes)
    torch.frombuffer(data, dtype=torch.uint8).copy_(tensor)
    return data


def random_bytes(size, seed):
    generator = torch.Generator("cuda").manual_seed(seed)
    tensor = torch.randint(256, (size,), generator=generator, dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    return tensor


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
