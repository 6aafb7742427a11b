"""Prints the version of Landlock that the kernel offers, or -1."""

import ctypes

LANDLOCK_CREATE, ASK_VERSION = 444, 1
print(ctypes.CDLL(None).syscall(LANDLOCK_CREATE, None, 0, ASK_VERSION))
