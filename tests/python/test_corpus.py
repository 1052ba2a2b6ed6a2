"""The corpus of the one fuzz target that is Python."""

import runpy
import tarfile
from pathlib import Path

FUZZ = Path(__file__).parents[1] / "fuzz"


def test_descriptor_bytes_are_read_or_refused():
    try_input = runpy.run_path(FUZZ / "descriptors.py")["try_input"]
    with tarfile.open(FUZZ / "corpus/descriptors.tar.xz") as corpus:
        inputs = [corpus.extractfile(entry).read() for entry in corpus if entry.isfile()]
    assert len(inputs) > 10
    for data in inputs:
        try_input(data)
