"""`hold SECRET CMD...` runs CMD with a key in a new session keyring; `read` prints that key."""

import ctypes
import os
import sys

ADD_KEY, KEYCTL = {"x86_64": (248, 250), "aarch64": (217, 219)}[os.uname().machine]
JOIN_SESSION_KEYRING, SEARCH, READ = 1, 10, 11
SESSION_KEYRING = ctypes.c_long(-3)
libc = ctypes.CDLL(None, use_errno=True)


def syscall(*arguments):
    result = libc.syscall(*arguments)
    if result < 0:
        sys.exit(os.strerror(ctypes.get_errno()))
    return result


if sys.argv[1] == "hold":
    secret = sys.argv[2].encode()
    syscall(KEYCTL, JOIN_SESSION_KEYRING, None)
    syscall(ADD_KEY, b"user", b"tideyard-test", secret, len(secret), SESSION_KEYRING)
    os.execvp(sys.argv[3], sys.argv[3:])

key = syscall(KEYCTL, SEARCH, SESSION_KEYRING, b"user", b"tideyard-test", 0)
buffer = ctypes.create_string_buffer(256)
syscall(KEYCTL, READ, key, buffer, len(buffer))
print(buffer.value.decode())
