"""Run the command in the arguments so that `flock` and `fcntl` locks fail with ENOSYS, as on Lustre with `noflock`.

A seccomp filter applies to every library and every descendant process.
"""

import ctypes
import errno
import fcntl
import os
import platform
import struct
import sys

_SYSCALL_NUMBERS = {"x86_64": (73, 72), "aarch64": (32, 25)}  # flock and fcntl
_LOCK_COMMANDS = [getattr(fcntl, f"F_{kind}{name}") for kind in ("", "OFD_") for name in ("GETLK", "SETLK", "SETLKW")]
# From linux/filter.h, linux/seccomp.h and linux/prctl.h.
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_SYSCALL_NUMBER_OFFSET, _SECOND_ARGUMENT_OFFSET = 0, 24
_ALLOW, _FAIL_WITH_ERRNO = 0x7FFF0000, 0x00050000
_SET_NO_NEW_PRIVILEGES, _SET_SECCOMP, _FILTER_MODE = 38, 22, 2


def disable_file_locks():
    flock_number, fcntl_number = _SYSCALL_NUMBERS[platform.machine()]
    command_count = len(_LOCK_COMMANDS)
    # An instruction is an opcode, the offsets to jump by if true and if false, and an operand.
    instructions = [
        (_LOAD, 0, 0, _SYSCALL_NUMBER_OFFSET),
        (_JUMP_IF_EQUAL, command_count + 3, 0, flock_number),
        (_JUMP_IF_EQUAL, 0, command_count + 1, fcntl_number),
        (_LOAD, 0, 0, _SECOND_ARGUMENT_OFFSET),
        *((_JUMP_IF_EQUAL, command_count - index, 0, command) for index, command in enumerate(_LOCK_COMMANDS)),
        (_RETURN, 0, 0, _ALLOW),
        (_RETURN, 0, 0, _FAIL_WITH_ERRNO | errno.ENOSYS),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    prctl = ctypes.CDLL(None, use_errno=True).prctl
    if prctl(_SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0) or prctl(_SET_SECCOMP, _FILTER_MODE, program, 0, 0):
        raise OSError(ctypes.get_errno(), "the seccomp filter could not be installed")


if __name__ == "__main__":
    disable_file_locks()
    os.execvp(sys.argv[1], sys.argv[1:])
