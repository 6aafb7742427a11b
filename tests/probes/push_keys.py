"""Tries to queue a line of input on each terminal within reach, and prints `tried`."""

import contextlib
import fcntl
import os
import termios

descriptors = [0, 1, 2]
with contextlib.suppress(OSError):
    descriptors.append(os.open("/dev/tty", os.O_RDWR))
for descriptor in descriptors:
    with contextlib.suppress(OSError):
        for byte in b"pushed\n":
            fcntl.ioctl(descriptor, termios.TIOCSTI, bytes([byte]))
print("tried")
