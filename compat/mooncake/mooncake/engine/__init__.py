"""Mooncake's TransferEngine on Towline.

This is a package because Python prefers a package to an `engine.so`, which another of Mooncake's
distributions may have left beside it.
"""

from mooncake.engine._api import TransferEngine
from mooncake.engine._types import TransferNotify, TransferOpcode

__all__ = ["Read", "TransferEngine", "TransferNotify", "TransferOpcode", "Write"]

Read, Write = TransferOpcode.Read, TransferOpcode.Write
