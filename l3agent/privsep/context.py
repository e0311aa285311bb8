"""The privsep context, and calls to `Dataplane` as bytes. Decoding checks them for the privileged side."""

import functools
import typing
from typing import Any

import msgspec
from oslo_privsep import capabilities, priv_context

from l3agent.errors import DataplaneError, RefusedCall, one_line
from l3agent.model.values import decode_text, encode_text
from l3agent.state.dataplane import Dataplane

METHODS = frozenset(name for name in vars(Dataplane) if not name.startswith("_"))
CONTEXT = priv_context.PrivContext(
    "l3agent.privsep",
    cfg_section="privsep_l3agent",
    capabilities=[
        capabilities.CAP_NET_ADMIN,
        capabilities.CAP_NET_RAW,
        # The events of other namespaces.
        capabilities.CAP_NET_BROADCAST,
        # Namespaces and their mounts.
        capabilities.CAP_SYS_ADMIN,
        # The files and processes of daemons that run as other users.
        capabilities.CAP_CHOWN,
        capabilities.CAP_DAC_OVERRIDE,
        capabilities.CAP_KILL,
    ],
)
# Filled in the privileged process alone.
served: list[Dataplane] = []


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


@CONTEXT.entrypoint
def call(method: str, arguments: bytes) -> bytes:
    try:
        return serve(served[0], method, arguments)
    except DataplaneError:
        raise
    except Exception as error:
        # privsep can rebuild only simple exceptions on the other side.
        raise DataplaneError(one_line(error)) from error
