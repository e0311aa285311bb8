"""The one door for outside data, with its limits, and Neutron's versioned objects."""

import contextlib
import json
from typing import Any, ClassVar, TypeVar

import msgspec

from l3agent.errors import MalformedInput
from l3agent.model import agent_modes
from l3agent.model.values import IP, Text, Value, decode_text, encode_text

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


class VersionedObject(Value, frozen=True):
    """A subclass lists the fields that it needs. A field named `_kind` gets the object's own type."""

    resource_type: ClassVar[str]
    # One that all supported releases of Neutron serve.
    resource_version: ClassVar[str]


class _Binding(Value, frozen=True):
    host: Text | None = None
    status: Text | None = None


class _Allocation(Value, frozen=True):
    ip_address: IP


class PortObject(VersionedObject, frozen=True):
    resource_type: ClassVar[str] = "Port"
    resource_version: ClassVar[str] = "1.9"

    id: Text
    device_id: Text | None = None
    fixed_ips: tuple[_Allocation, ...] | None = None
    bindings: tuple[_Binding, ...] | None = None

    @property
    def host(self) -> str | None:
        return next((b.host for b in self.bindings or () if b.status != "INACTIVE"), None)


class AgentObject(VersionedObject, frozen=True):
    resource_type: ClassVar[str] = "Agent"
    resource_version: ClassVar[str] = "1.1"

    host: Text
    # Versioned objects carry a dict as its JSON text.
    configurations: dict[str, Any] | str
    admin_state_up: bool = True

    @property
    def reported(self) -> dict[str, Any]:
        """The `configurations` of its last heartbeat."""
        settings: Any = self.configurations
        with contextlib.suppress(ValueError, RecursionError):
            settings = json.loads(settings) if isinstance(settings, str) else settings
        return settings if isinstance(settings, dict) else {}

    @property
    def has_fip_namespaces(self) -> bool:
        reported = self.reported
        return bool(reported) and agent_modes.has_fip_namespaces(agent_modes.reported_in(reported))


def _unwrap(raw: object, depth: int = 0) -> object:
    if depth > MAX_NESTING:
        raise MalformedInput(f"an object is nested deeper than {MAX_NESTING} levels")
    if isinstance(raw, list | tuple):
        return [_unwrap(item, depth + 1) for item in raw]
    if isinstance(raw, dict) and isinstance(data := raw.get("versioned_object.data"), dict):
        fields = {key: _unwrap(value, depth + 1) for key, value in data.items()}
        return fields | {"_kind": raw.get("versioned_object.name")}
    return raw


def _title(fields: object, kind: type) -> str:
    """What an error calls the object."""
    known = fields if isinstance(fields, dict) else {}
    names = (
        f" {words}{known[key]!a:.40}"
        for words, key in (("", "id"), ("of router ", "router_id"))
        if known.get(key)
    )
    return kind.__name__ + "".join(names).replace("'", "")


def parse_objects(raw: object, kind: type[T]) -> tuple[T, ...]:
    items = parse_list(raw, kind.__name__, MAX_PER_ROUTER)
    return tuple(parse(fields, kind, _title(fields, kind)) for fields in map(_unwrap, items))
