"""Checks a binary wheel against what docs/packaging.md promises, without running anything in it."""

import io
import re
import subprocess
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path

from elftools.elf.dynamic import DynamicSegment
from elftools.elf.elffile import ELFFile

ROOT = Path(__file__).resolve().parents[2]
SIZE_LIMIT = 10_000_000
OLDEST_GLIBC = {"x86_64": 28, "aarch64": 28, "riscv64": 36}
LARGEST_PAGE = {"EM_AARCH64": 65536}
FAT_BINARY_MAGIC = bytes.fromhex("50ed55ba01001000")
ALLOWED_LIBRARY = re.compile(r"(lib(c|dl|m|pthread|rt)|ld-linux.*|libtowline-bundle-\w+)\.so\b")
ALLOWED_EXPORT = re.compile(r"tl_\w+_plugin|towline_\w+|PyInit__native")
FOREIGN_IMPORT = re.compile(
    r"_Z|__atomic_|aws_|_*(cu|hip|nv)[A-Z]|_*cuda|nvml|uc[mpst]_|ibv_|fi_|.*(torch|c10)"
)
LICENCES = "aws curl expat jansson libevent libfabric liburing openssl ucx uthash xxhash"

UCX = "towline/plugins/ucx/"
UCX_ARCHITECTURES = ("x86_64", "aarch64")
UCX_LICENCES = "libnl rdma-core NOTICE"
UCX_LIBRARIES = """libucp libuct libucs libucm ucx/libuct_ib ucx/libuct_ib_mlx5 ucx/libuct_cuda
    libibverbs libnl-3 libnl-route-3 libbnxt_re liberdma libhns libirdma libmana libmlx4 libmlx5
    libqedr librxe"""
UCX_FILES = {f"{UCX}lib/{name}.towline.so" for name in UCX_LIBRARIES.split()}
UCX_FILES.add(f"{UCX}etc/ucx/ucx.conf")
UCX_OPTIONAL_FILES = {f"{UCX}lib/libionic.towline.so"}
UCX_CUDA_MODULE = f"{UCX}lib/ucx/libuct_cuda.towline.so"
DRIVER_LIBRARIES = {"libcuda.so.1", "libnvidia-ml.so.1"}
DRIVER_CALL = re.compile(r"(cu|nvml)[A-Z]")

NIXL = "towline/plugins/nixl/"
NIXL_CXX_ARCHITECTURES = ("x86_64", "aarch64")
NIXL_CXX = f"{NIXL}libnixl.so"
NIXL_EMPTY = [f"{NIXL}lib{name}.so" for name in ("nixl_build", "nixl_common", "serdes")]
NIXL_EXPORTS = {
    f"{NIXL}libtowline_nixl.so": re.compile(r"nx_\w+"),
    f"{NIXL}libnixl_capi.so": re.compile(r"nixl_capi_\w+"),
    NIXL_CXX: re.compile(r"_Z(NK?|T[ISV]|eq|eqI|ne)?(RK)?\d+(nixl|default_metadata_label)\w*"),
}
CXX_LIBRARIES = {"libstdc++.so.6", "libgcc_s.so.1"}
CXX_RUNTIME = re.compile(r"_Z(N?K?S[a-z]|T[ISV](N?St|N10__cxxabiv1)|[nd][wal])")
CXX11_ABI_SYMBOL = b"_ZN9nixlAgentC1ERKNSt7__cxx1112basic_string"


def plugin_names() -> list[str]:
    lists = "".join(path.read_text() for path in ROOT.glob("src/**/CMakeLists.txt"))
    return re.findall(r"towline_plugin\((\w+)", lists)


def missing_contents(files: dict[str, bytes]) -> Iterator[str]:
    wanted = [f"towline/plugins/towline-{name}.so" for name in plugin_names()]
    wanted += [f"/licenses/bundled/{name}" for name in LICENCES.split()]
    wanted += ["/licenses/LICENSE", "/scripts/towline", "towline/py.typed", "/towline.h"]
    for ending in wanted:
        if not any(name.endswith(ending) for name in files):
            yield f"there is no {ending}"
    extension = next(content for name, content in files.items() if re.search(r"/_native.*so", name))
    programs = len(list(ROOT.glob("src/**/*.cu")))
    if extension.count(FAT_BINARY_MAGIC) < programs or b"12.9\0" not in extension:
        yield f"the extension lacks the {programs} fat binaries of nvcc 12.9"


def ucx_faults(files: dict[str, bytes]) -> Iterator[str]:
    """Only listed files may be carried, as some modules of UCX are proprietary."""
    carried = {name for name in files if name.startswith(UCX) and not name.endswith("/")}
    yield from (f"there is no {name}" for name in UCX_FILES - carried)
    yield from (f"it carries {name}" for name in carried - UCX_FILES - UCX_OPTIONAL_FILES)
    for licence in UCX_LICENCES.split():
        if not any(name.endswith(f"/licenses/bundled/{licence}") for name in files):
            yield f"there is no licenses/bundled/{licence}"


def nixl_faults(files: dict[str, bytes], needs_cxx: bool) -> Iterator[str]:
    """auditwheel holds libnixl.so to the libstdc++ of the wheel's tag."""
    wanted = set(NIXL_EXPORTS) - {NIXL_CXX}
    if needs_cxx or NIXL_CXX in files:
        cxx = ROOT / "compat/cxx"
        wanted |= {NIXL_CXX, *NIXL_EMPTY, f"{NIXL}pkgconfig/nixl.pc"}
        wanted |= {f"{NIXL}{path.relative_to(cxx)}" for path in cxx.glob("include/**/*.h")}
    yield from (f"there is no {name}" for name in wanted - set(files))
    if NIXL_CXX in files and CXX11_ABI_SYMBOL not in files[NIXL_CXX]:
        yield f"{NIXL_CXX} does not have libstdc++'s C++11 ABI"


def linkage_faults(name: str, files: dict[str, bytes]) -> Iterator[str]:
    content = files[name]
    is_ucx, uses_driver = name.startswith(UCX), name == UCX_CUDA_MODULE
    is_cxx = name == NIXL_CXX
    home = tuple(folder for folder in (UCX, NIXL) if name.startswith(folder))
    libraries = {Path(other).name for other in files if other.startswith(home)}
    if uses_driver:
        libraries |= DRIVER_LIBRARIES
    if is_cxx or name in NIXL_EMPTY:
        libraries |= CXX_LIBRARIES
    elf = ELFFile(io.BytesIO(content))
    dynamic = next(part for part in elf.iter_segments() if isinstance(part, DynamicSegment))
    for tag in dynamic.iter_tags():
        if hasattr(tag, "needed") and not (
            ALLOWED_LIBRARY.match(tag.needed) or tag.needed in libraries
        ):
            yield f"needs {tag.needed}"
        for folder in getattr(tag, "rpath", getattr(tag, "runpath", "$ORIGIN")).split(":"):
            if not folder.startswith("$ORIGIN"):
                yield f"looks for libraries in '{folder}'"
    is_program = any(elf.iter_segments("PT_INTERP"))
    for symbol in dynamic.iter_symbols():
        is_import = symbol["st_shndx"] == "SHN_UNDEF"
        is_export = not (is_import or is_program or symbol["st_info"]["bind"] == "STB_LOCAL")
        is_version = symbol["st_shndx"] == "SHN_ABS"
        if is_ucx and (is_version or symbol.name == "ucs_module_global_init"):
            continue
        if uses_driver and is_import and DRIVER_CALL.match(symbol.name):
            continue
        if is_cxx and is_import and CXX_RUNTIME.match(symbol.name):
            continue
        if is_import and FOREIGN_IMPORT.match(symbol.name):
            yield f"imports {symbol.name}"
        if is_export and not NIXL_EXPORTS.get(name, ALLOWED_EXPORT).fullmatch(symbol.name):
            yield f"exports {symbol.name}"
    page = LARGEST_PAGE.get(elf["e_machine"], 4096)
    if any(part["p_align"] < page for part in elf.iter_segments("PT_LOAD")):
        yield f"cannot be loaded with pages of {page} bytes"
    if str(ROOT).encode() + b"/" in content:
        yield f"names the folder that it was built in, {ROOT}"


def tool_faults(wheel: Path) -> Iterator[str]:
    commands = [["auditwheel", "show"]]
    if "-abi3-" in wheel.name:
        commands.append(["abi3audit", "--strict"])
    for command in commands:
        result = subprocess.run([*command, wheel], capture_output=True, text=True)
        if result.returncode:
            yield f"{command[0]} says: {result.stdout}{result.stderr}"


def faults(wheel: Path) -> Iterator[str]:
    if wheel.stat().st_size >= SIZE_LIMIT:
        yield f"it is over the limit of {SIZE_LIMIT:,} bytes"
    tag = re.search(r"manylinux_2_(\d+)_(\w+)", wheel.name)
    if not tag or int(tag[1]) > OLDEST_GLIBC[tag[2]]:
        yield "it needs too new a glibc"
    with zipfile.ZipFile(wheel) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    yield from missing_contents(files)
    if wheel.stem.endswith(UCX_ARCHITECTURES):
        yield from ucx_faults(files)
    yield from nixl_faults(files, wheel.stem.endswith(NIXL_CXX_ARCHITECTURES))
    for name, content in files.items():
        if content.startswith(b"\x7fELF"):
            yield from (f"{name} {fault}" for fault in linkage_faults(name, files))
    yield from tool_faults(wheel)


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(f"usage: {sys.argv[0]} WHEEL")
    wheel = Path(sys.argv[1])
    if found := list(faults(wheel)):
        sys.exit("\n".join(f"{wheel.name}: {fault}" for fault in found))
    print(f"{wheel.name}: {wheel.stat().st_size / 1e6:.2f} MB, and passes the audit")


if __name__ == "__main__":
    main()
