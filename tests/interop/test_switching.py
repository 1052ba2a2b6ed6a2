"""The docs' commands for switching to Towline and back, on NVIDIA's and Mooncake's own wheels."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path

import pytest

pytestmark = pytest.mark.timeout(900)

ROOT = Path(__file__).parents[2]
DOWNLOADS = Path(os.environ["INTEROP_DOWNLOADS"])
INSTALL_RECORDS = {"RECORD", "REQUESTED", "INSTALLER", "direct_url.json"}
TRY_NIXL = """
import sys, nixl_cu12._api, nixl_cu13._api, nixl
assert nixl_cu12._api is nixl_cu13._api is nixl._api
assert nixl.nixl_agent("a").get_agent_metadata() and "towline" in sys.modules
print(nixl.__version__)
"""
TRY_MOONCAKE = """
import sys, mooncake.engine
assert mooncake.engine.TransferEngine().initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
assert "towline" in sys.modules
"""


def documented(page, heading):
    """The section's first two blocks of commands: to Towline, and back."""
    section = (ROOT / "docs" / page).read_text().partition(f"\n## {heading}")[2]
    return re.findall(r"```sh\n(.*?)```", section, re.DOTALL)[:2]


def make_wheel(folder, name, version, requirement=None):
    path, info = folder / f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    metadata += f"Requires-Dist: {requirement}\n" if requirement else ""
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{info}/METADATA", metadata)
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")
    return path


class Environment:
    """A venv, and a checkout's folders beside it. Its index offers a newer torch and numpy."""

    def __init__(self, folder):
        self.folder = folder
        subprocess.run([sys.executable, "-m", "venv", folder / "env"], check=True)
        shutil.copytree(ROOT / "compat", folder / "compat")
        shutil.copytree(DOWNLOADS / "dist", folder / "dist")
        (folder / "index").mkdir()
        for name in "torch", "numpy":
            make_wheel(folder / "index", name, "9")
            self.run(f"pip install {make_wheel(folder, name, '2+own')}")

    def run(self, commands, **variables):
        variables |= {
            "PATH": f"{self.folder}/env/bin:/usr/bin:/bin",
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": f"{DOWNLOADS}/index {self.folder}/index",
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        }
        return subprocess.check_output(
            ["sh", "-ec", commands], cwd=self.folder, env=variables, text=True
        )

    def python(self, code):
        return self.run('python -I -c "$CODE"', CODE=code).strip()

    def files(self):
        """The CRC of each installed file, by path."""
        root = self.folder / "env"
        return {
            str(path.relative_to(root)): zlib.crc32(path.read_bytes())
            for path in root.rglob("*")
            if path.is_file() and path.suffix != ".pyc" and path.name not in INSTALL_RECORDS
        }


@pytest.fixture
def environment(tmp_path):
    yield Environment(tmp_path)
    shutil.rmtree(tmp_path / "env")


def assert_only_added(before, after, names):
    assert before.items() <= after.items()
    assert [path for path in after.keys() - before.keys() if not re.search(names, path)] == []


@pytest.mark.parametrize("version", ["1.3.2", "1.5.0", "1.5.2"])
def test_nixl_is_replaced_and_restored(environment, version):
    forth, back = documented("packaging.md", "Switching")
    engine = make_wheel(environment.folder, "engine", "1", f"nixl=={version}")
    environment.run(f"pip install --no-deps {engine}")
    others = environment.files()
    environment.run(f"pip install {engine}")
    nvidias = environment.files()
    if version != "1.5.2":
        build = "rm dist/nixl-*.whl; pip wheel --no-deps --wheel-dir dist ./compat"
        environment.run(build, TOWLINE_NIXL_VERSION=version)

    environment.run(forth)
    ours = environment.files()
    assert_only_added(others, ours, "towline|nixl")
    assert not [path for path in ours if re.search("mooncake|(?<!plugins/nixl/)libnixl", path)]
    assert environment.python(TRY_NIXL) == f"{version}+towline"
    environment.run(f"pip check; pip install {engine}")
    assert environment.files() == ours, "installing the engine again must keep Towline"

    environment.run(back.replace("1.5.2", version))
    environment.run("pip check")
    assert environment.files() == nvidias


def test_a_version_that_is_none_is_refused(environment):
    build = "! pip wheel --no-deps ./compat 2>&1"
    assert "such as 1.3.2" in environment.run(build, TOWLINE_NIXL_VERSION="latest")


@pytest.mark.parametrize("name", ["mooncake-transfer-engine", "mooncake-transfer-engine-non-cuda"])
def test_mooncake_is_replaced_and_restored(environment, name):
    forth, back = documented("mooncake.md", "Install")
    environment.run("pip install --no-deps --find-links dist towline")
    others = environment.files()
    environment.run(f"pip install --no-deps {name}==0.3.13.post1")
    mooncakes = environment.files()

    environment.run(forth)
    assert_only_added(others, environment.files(), "mooncake")
    environment.python(TRY_MOONCAKE)
    engine = make_wheel(environment.folder, "engine", "1", "mooncake-transfer-engine==0.3.13.post1")
    environment.run(f"pip install {engine}; pip check; pip uninstall -y engine")
    environment.python(TRY_MOONCAKE)

    environment.run(back.replace("mooncake-transfer-engine==", f"{name}=="))
    assert environment.files() == mooncakes
