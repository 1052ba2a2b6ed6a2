"""What a soak worker's process holds, read from outside it."""

import os
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Footprint:
    kib: int  # of private memory
    descriptors: int
    mappings: int
    allocated: set  # the inodes of its own shareable memory
    borrowed: list  # an inode for each mapping of a peer's


def footprint_of(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    mappings = [line.split() for line in Path(f"/proc/{pid}/maps").read_text().splitlines()]
    shareable = [fields for fields in mappings if "towline-memory" in "".join(fields[5:])]
    return Footprint(
        kib=int(status.partition("RssAnon:")[2].split()[0]),
        descriptors=len(os.listdir(f"/proc/{pid}/fd")),
        mappings=len(mappings),
        allocated={inode for _, rights, _, _, inode, *_ in shareable if "w" in rights},
        borrowed=[inode for _, rights, _, _, inode, *_ in shareable if "w" not in rights],
    )


def count_mappings_of_freed_memory(footprints):
    live = set().union(*(footprint.allocated for footprint in footprints))
    return sum(inode not in live for footprint in footprints for inode in footprint.borrowed)
