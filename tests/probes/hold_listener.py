"""Runs a command under a seccomp filter with a listener, of which a process can have only one."""

import ctypes
import platform
import struct
import subprocess
import sys

NO_NEW_PRIVILEGES, SET_MODE_FILTER, NEW_LISTENER = 38, 1, 8
libc = ctypes.CDLL(None)
allow = ctypes.create_string_buffer(struct.pack("HBBI", 0x06, 0, 0, 0x7FFF0000))
program = struct.pack("HP", 1, ctypes.addressof(allow))
seccomp = 277 if platform.machine() == "aarch64" else 317
assert libc.prctl(NO_NEW_PRIVILEGES, 1, 0, 0, 0) == 0
assert libc.syscall(seccomp, SET_MODE_FILTER, NEW_LISTENER, program) >= 0
sys.exit(subprocess.run(sys.argv[1:]).returncode)
