"""The headers that the wheels carry."""

from pathlib import Path

import pytest

import nixl
import towline

ROOT = Path(__file__).parents[2]


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in files}


@pytest.mark.parametrize(("package", "source"), [(towline, "include"), (nixl, "compat/include")])
def test_get_include_holds_the_public_headers(package, source):
    assert contents(Path(package.get_include())) == contents(ROOT / source) != {}
