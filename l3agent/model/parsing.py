"""The one door for outside data, and the limits on what comes through it."""

from typing import Any, TypeVar

import msgspec

from l3agent.errors import MalformedInput
from l3agent.model.values import decode_text, encode_text

T = TypeVar("T")

MAX_FILE_BYTES = 256 * 2**20
MAX_NESTING = 32
MAX_ROUTERS = 50_000
MAX_PORTS = 2_000
MAX_PER_PORT = 2_000
MAX_PER_ROUTER = 30_000
MAX_NEIGHBOURS = 200_000


def parse(raw: object, kind: type[T], what: str) -> T:
    """Convert plain data to `kind`, or raise MalformedInput with the field at fault."""
    try:
        return msgspec.convert(raw, kind, dec_hook=decode_text)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise MalformedInput(f"{what}: {str(error).replace('`$.', '`')}") from None


def plain(value: object) -> Any:
    """The reverse of `parse`: a value as lists, dicts and text."""
    return msgspec.to_builtins(value, enc_hook=encode_text)


def parse_list(raw: object, what: str, limit: int) -> list[Any]:
    """Check the outside of a list whose items are parsed one by one."""
    if not isinstance(raw, list | tuple):
        raise MalformedInput(f"{what}: expected a list, got {type(raw).__name__}")
    if len(raw) > limit:
        raise MalformedInput(f"{what}: {len(raw)} items, and the limit is {limit}")
    return list(raw)
