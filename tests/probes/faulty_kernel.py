"""`FAULT CMD...` runs CMD under a seccomp filter that takes one protection away."""

import ctypes
import errno
import os
import struct
import sys

LANDLOCK_CREATE, LANDLOCK_ADD_RULE, LANDLOCK_RESTRICT = 444, 445, 446
SECCOMP = {"x86_64": 317, "aarch64": 277}[os.uname().machine]
# For each fault, the calls that are skipped and the error that they give; 0 is success.
FAULTS = {
    "none": ([], 0),
    "landlock-missing": ([LANDLOCK_CREATE, LANDLOCK_ADD_RULE, LANDLOCK_RESTRICT], errno.ENOSYS),
    "landlock-refuses": ([LANDLOCK_RESTRICT], errno.EPERM),
    "landlock-pretends": ([LANDLOCK_RESTRICT], 0),
    "seccomp-refuses": ([SECCOMP], errno.EINVAL),
    "seccomp-pretends": ([SECCOMP], 0),
}
LOAD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
ERRNO, ALLOW = 0x0005_0000, 0x7FFF_0000
PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS, MODE_FILTER = 22, 38, 2

calls, error = FAULTS[sys.argv[1]]
program = [(LOAD, 0, 0, 0)]
for call in calls:
    program += [(JUMP_IF_EQUAL, 0, 1, call), (RETURN, 0, 0, ERRNO | error)]
program.append((RETURN, 0, 0, ALLOW))

code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
header = struct.pack("HP", len(program), ctypes.addressof(code))
libc = ctypes.CDLL(None, use_errno=True)
if libc.prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) or libc.prctl(PR_SET_SECCOMP, MODE_FILTER, header):
    sys.exit(f"cannot set the filter: {os.strerror(ctypes.get_errno())}")
os.execvp(sys.argv[2], sys.argv[2:])
