"""Closes a gap of Landlock before Linux 6.2, under which a process can empty a file that it may not write.

Keepers import this, so it imports only the standard library. The numbers are those of linux/seccomp.h.
"""

import ctypes
import errno
import os
import struct
import sys

# The architecture's audit code, the number of `truncate`, and for each `open` the position of its flags.
_MACHINES = {"x86_64": (0xC000003E, 76, {2: 1, 257: 2}), "aarch64": (0xC00000B7, 45, {56: 2})}
_MACHINE = _MACHINES.get(os.uname().machine) if sys.platform == "linux" else None
KNOWS_THIS_MACHINE = _MACHINE is not None

_IO_URING_SETUP, _OPENAT2 = 425, 437  # a filter cannot see their flags, and programs do without them
_FIRST_X32_CALL = 0x40000000
_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_NUMBER_AT, _ARCHITECTURE_AT, _ARGUMENTS_AT = 0, 4, 16
_ALLOW, _FAIL_WITH = 0x7FFF0000, 0x50000
_PR_SET_SECCOMP, _FILTER = 22, 2

Instruction = tuple[int, int, int, int]  # the operation, how many to skip if true and if false, the operand


def forbid_truncation_without_write_access() -> None:
    """Installs the filter. The process must have given up new privileges. Raises OSError."""
    assert _MACHINE is not None
    architecture, truncate, opens = _MACHINE
    denied, absent = (_RETURN, 0, 0, _FAIL_WITH | errno.EACCES), (_RETURN, 0, 0, _FAIL_WITH | errno.ENOSYS)
    allowed = _RETURN, 0, 0, _ALLOW
    program = [(_LOAD, 0, 0, _ARCHITECTURE_AT), (_IF_EQUAL, 1, 0, architecture), absent]
    program += [(_LOAD, 0, 0, _NUMBER_AT), (_IF_AT_LEAST, 0, 1, _FIRST_X32_CALL), absent]
    for number, outcome in ((truncate, denied), (_IO_URING_SETUP, absent), (_OPENAT2, absent)):
        program += [(_IF_EQUAL, 0, 1, number), outcome]
    for number, position in opens.items():
        program += [(_IF_EQUAL, 0, 6, number), (_LOAD, 0, 0, _ARGUMENTS_AT + 8 * position)]
        # Landlock checks no right to write when a file is opened for reading, or for neither.
        program += [(_AND, 0, 0, os.O_TRUNC | os.O_ACCMODE), (_IF_EQUAL, 1, 0, os.O_TRUNC | os.O_RDONLY)]
        program += [(_IF_EQUAL, 0, 1, os.O_TRUNC | os.O_ACCMODE), denied, allowed]
    install([*program, allowed])


def install(program: list[Instruction]) -> None:
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_SECCOMP, ctypes.c_ulong(_FILTER), header) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
