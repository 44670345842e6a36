"""Linux's Landlock, by which a process gives up access to files for itself and all that it starts.

Keepers import this, so it imports only the standard library. The numbers are those of linux/landlock.h.
"""

import ctypes
import os
import stat
import struct
import sys
from collections.abc import Iterable
from enum import IntEnum
from functools import cache

from hostler_node.sandbox import seccomp


class FileAccess(IntEnum):
    """The rights to a file, or to all beneath a folder. Names can always be listed."""

    NONE = 0
    READ = 1  # which includes running a program, and connecting to a socket
    WRITE = 2


Rule = tuple[str, int]  # a path, and a FileAccess

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1
_PR_SET_NO_NEW_PRIVS = 38

_WRITE_FILE, _READ_FILE = 1 << 1, 1 << 2
_MAKE_OR_REMOVE = 0b1_1111_1111 << 4
_MAKE_DEVICE = 1 << 6 | 1 << 11
_MOVE, _TRUNCATE, _CONNECT = 1 << 13, 1 << 14, 1 << 16
_FIRST_VERSION = {_MOVE: 2, _TRUNCATE: 3, _CONNECT: 9}
_SCOPE_SIGNALS, _FIRST_VERSION_WITH_SCOPES = 1 << 1, 6

_FOR_FILES = _WRITE_FILE | _READ_FILE | _TRUNCATE | _CONNECT
_RIGHTS = {
    FileAccess.READ: _READ_FILE | _CONNECT,
    FileAccess.WRITE: (_FOR_FILES | _MAKE_OR_REMOVE | _MOVE) & ~_MAKE_DEVICE,
}

# What root needs to use other users' files, bind low ports and lock memory: numbers of linux/capability.h.
# Several of the others lead past Landlock. CAP_PERFMON, for one, reads any process's environment.
_KEPT_CAPABILITIES = sum(1 << number for number in (0, 1, 2, 3, 4, 5, 6, 7, 10, 14, 23, 24))
_CAPABILITY_VERSION_3 = 0x20080522


@cache
def version() -> int:
    """Gives 0 where this host cannot confine a process."""
    if sys.platform != "linux":
        return 0
    try:
        found = _syscall(_CREATE_RULESET, 0, 0, _ASK_VERSION)
    except OSError:
        return 0
    return found if found >= _FIRST_VERSION[_TRUNCATE] or seccomp.KNOWS_THIS_MACHINE else 0


def confine(grants: Iterable[Rule], abi: int) -> None:
    """Leaves this process only what is granted. `abi` is at most `version()`. Raises OSError.

    Landlock also keeps it from the memory and the environment of every process that it has not started.
    """
    handled = _FOR_FILES | _MAKE_OR_REMOVE | _MOVE
    handled -= sum(right for right, first in _FIRST_VERSION.items() if abi < first)
    attributes = struct.pack("QQQ", handled, 0, _SCOPE_SIGNALS if abi >= _FIRST_VERSION_WITH_SCOPES else 0)
    ruleset = _syscall(_CREATE_RULESET, attributes, len(attributes), 0)
    try:
        for path, access in grants:
            _allow(ruleset, path, _RIGHTS[FileAccess(access)] & handled)
        _checked(_libc().prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))))
        _syscall(_RESTRICT_SELF, ruleset, 0)
    finally:
        os.close(ruleset)
    if not handled & _TRUNCATE:
        seccomp.forbid_truncation_without_write_access()
    _drop_capabilities()


def _allow(ruleset: int, path: str, rights: int) -> None:
    """Adds one rule. A path that is gone, or that takes no rule, is left without access."""
    try:
        descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    except OSError:
        return
    try:
        rights &= -1 if stat.S_ISDIR(os.fstat(descriptor).st_mode) else _FOR_FILES
        _syscall(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
    except OSError:
        pass
    finally:
        os.close(descriptor)


def _drop_capabilities() -> None:
    header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0)
    sets = (ctypes.c_uint32 * 6)()  # three sets of the first 32 capabilities, and then three of the rest
    _checked(_libc().capget(header, sets))
    if any(sets):
        kept = (ctypes.c_uint32 * 6)(*(each & _KEPT_CAPABILITIES for each in sets[:3]))
        _checked(_libc().capset(header, kept))


def _syscall(*arguments: int | bytes) -> int:
    return _checked(_libc().syscall(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments)))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)
