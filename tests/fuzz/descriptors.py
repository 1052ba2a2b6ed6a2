#!/usr/bin/env python
"""Descriptor lists from a peer, for `nixl`'s deserialize_descs. Atheris runs it, on libFuzzer."""

import pickle
import sys
from contextlib import suppress


def try_input(data):
    """Both as it is, and as the payload of a list that was pickled rightly."""
    from nixl import _descs, _pickles

    class Wrapped:
        def __reduce__(self):
            return _descs._restore, (data,)

    for pickled in (data, pickle.dumps(Wrapped())):
        with suppress(ValueError):
            if isinstance(descs := _pickles.deserialize(pickled), _descs._DescList):
                assert _pickles.deserialize(pickle.dumps(descs)) == descs


if __name__ == "__main__":
    import atheris

    with atheris.instrument_imports(include=["nixl._descs", "nixl._pickles", "pickletools"]):
        import pickletools  # noqa: F401

        import nixl._pickles  # noqa: F401
    atheris.Setup(sys.argv, try_input)
    atheris.Fuzz()
