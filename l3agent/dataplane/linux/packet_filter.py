"""Classic BPF, with which the kernel drops what a socket's reader would only throw away."""

import ctypes
import socket
import struct
from collections.abc import Sequence

LOAD_WORD, LOAD_HALF, LOAD_BYTE, AND, IF_EQUAL, _RETURN = 0x20, 0x28, 0x30, 0x54, 0x15, 0x06
LOAD_NUMBER, LOAD_INDEX, TO_INDEX, LOAD_INDEXED_WORD = 0x00, 0x01, 0x07, 0x40
IF_ANY_BIT, IF_ABOVE = 0x45, 0x25
# Loading from these gives the offset of a netlink attribute, and a random number.
FIND_ATTRIBUTE, RANDOM = 0xFFFFF000 + 12, 0xFFFFF000 + 56
# An operation, the steps to skip if it holds and if it does not, and its operand.
Step = tuple[int, int, int, int]
KEEP: Step = (_RETURN, 0, 0, 0xFFFFFFFF)
DROP: Step = (_RETURN, 0, 0, 0)

_SO_ATTACH_FILTER = 26


def keep_first(length: int) -> Step:
    return _RETURN, 0, 0, length


def attach(receiver: socket.socket, steps: Sequence[Step]) -> None:
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    receiver.setsockopt(
        socket.SOL_SOCKET, _SO_ATTACH_FILTER, struct.pack("HP", len(steps), ctypes.addressof(code))
    )
