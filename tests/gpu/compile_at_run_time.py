"""Compile a file with NVRTC or hiprtc, which have no system headers and need no GPU."""

import argparse
import ctypes
import sys
from pathlib import Path


def compile_source(library, source, options):
    """Return whether it compiled, and the compiler's messages."""
    runtime = ctypes.CDLL(str(library))
    prefix = "hiprtc" if hasattr(runtime, "hiprtcCreateProgram") else "nvrtc"

    def call(name, *arguments):
        return getattr(runtime, prefix + name)(*arguments)

    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    text, name = source.read_bytes(), source.name.encode()
    if call("CreateProgram", ctypes.byref(program), text, name, 0, None, None):
        return False, f"{prefix}CreateProgram failed"
    encoded = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
    failed = call("CompileProgram", program, len(options), encoded)
    call("GetProgramLogSize", program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value + 1)
    call("GetProgramLog", program, log)
    return not failed, log.value.decode()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=Path)
    parser.add_argument("source", type=Path)
    parser.add_argument("options", nargs=argparse.REMAINDER)
    compiled, messages = compile_source(**vars(parser.parse_args()))
    print(messages, end="", file=sys.stderr)
    sys.exit(not compiled or "warning" in messages)
