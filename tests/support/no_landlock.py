"""`python -m tests.support.no_landlock COMMAND...` runs it as on a kernel that lacks Landlock."""

import ctypes
import errno
import os
import sys

from hostler_node.sandbox import seccomp

PREFIX = (sys.executable, __file__)

if __name__ == "__main__":
    ctypes.CDLL(None).prctl(38, *map(ctypes.c_ulong, (1, 0, 0, 0)))  # no new privileges
    # System call 444 fails with ENOSYS, and all others are allowed.
    seccomp.install(
        [(0x20, 0, 0, 0), (0x15, 0, 1, 444), (6, 0, 0, 0x50000 | errno.ENOSYS), (6, 0, 0, 0x7FFF0000)]
    )
    os.execv(sys.argv[1], sys.argv[1:])
