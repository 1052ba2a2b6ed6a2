"""Bytes on a GPU: torch tensors, or with GPU_STANDIN set, look-alikes in the stand-in driver."""

import os

if os.environ.get("GPU_STANDIN"):
    from standin_arrays import (
        copy_seconds,
        download,
        late_fill,
        new_stream,
        random_bytes,
        upload,
    )
else:
    from torch_arrays import copy_seconds, download, late_fill, new_stream, random_bytes, upload

__all__ = ["copy_seconds", "download", "late_fill", "new_stream", "random_bytes", "upload"]
