"""Dynamo's KVBM binds to libnixl.so as it is imported. Its transfers need CUDA."""

import os

from checks import assert_runs_on_towline


def test_kvbm_imports_with_no_library_path():
    import kvbm

    assert kvbm.BlockManager
    assert_runs_on_towline(os.getpid())
