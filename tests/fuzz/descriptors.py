#!/usr/bin/env python
"""Descriptor lists from a peer, for `nixl`'s deserialize_descs. Atheris runs it, on libFuzzer."""

import pickle
import sys
from contextlib import suppress


def try_input(data):
    """Both as it is, and as the payload of a list that was pickled rightly."""
    from nixl import _descs

    class Wrapped:
        def __reduce__(self):
            return _descs._restore, (data,)

    for pickled in (data, pickle.dumps(Wrapped())):
        with suppress(ValueError):
            descs = _descs.deserialize(pickled)
            assert _descs.deserialize(pickle.dumps(descs)) == descs


if __name__ == "__main__":
    import atheris

    with atheris.instrument_imports(include=["nixl._descs", "pickletools"]):
        import pickletools  # noqa: F401

        import nixl._descs  # noqa: F401
    atheris.Setup(sys.argv, try_input)
    atheris.Fuzz()
