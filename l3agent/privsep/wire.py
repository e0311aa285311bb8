"""Calls to `Dataplane` as bytes. Decoding checks them, so the privileged side sees only valid values."""

import functools
import typing
from typing import Any

import msgspec

from l3agent.errors import RefusedCall
from l3agent.model.values import decode_text, encode_text
from l3agent.state.dataplane import Dataplane

METHODS = frozenset(name for name in vars(Dataplane) if not name.startswith("_"))


@functools.cache
def _decoders(method: str) -> tuple[msgspec.msgpack.Decoder[Any], msgspec.msgpack.Decoder[Any]]:
    if method not in METHODS:
        raise RefusedCall(f"the dataplane has no method {method[:60]!r}")
    hints = typing.get_type_hints(getattr(Dataplane, method), include_extras=True)
    result = hints.pop("return")
    arguments = tuple.__class_getitem__(tuple(hints.values()))
    return (
        msgspec.msgpack.Decoder(arguments, dec_hook=decode_text),
        msgspec.msgpack.Decoder(result, dec_hook=decode_text),
    )


def encode(value: object) -> bytes:
    return msgspec.msgpack.encode(value, enc_hook=encode_text)


def decode_result(method: str, data: bytes) -> Any:
    return _decoders(method)[1].decode(data)


def serve(dataplane: Dataplane, method: str, data: bytes) -> bytes:
    try:
        arguments = _decoders(method)[0].decode(data)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise RefusedCall(f"the dataplane refuses this {method}: {error}") from None
    return encode(getattr(dataplane, method)(*arguments))
