"""A transport that answers from a directory of saved replies."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from l3agent.errors import MalformedInput
from l3agent.model.components import ComponentType
from l3agent.model.parsing import MAX_FILE_BYTES, MAX_NESTING, MAX_ROUTERS, parse, parse_list
from l3agent.model.values import Value
from l3agent.rpc.transport import Method, NotSaved, Unsupported

FORMAT = 1


class _Manifest(Value, frozen=True):
    format: int
    host: str | None = None


def _check_nesting(value: object, path: Path) -> None:
    level: list[Any] = [value]
    for _ in range(MAX_NESTING + 1):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        level = [child for child in children if isinstance(child, dict | list)]
        if not level:
            return
    raise MalformedInput(f"{path} is nested deeper than {MAX_NESTING} levels")


def read_json(path: Path) -> Any:
    """UTF-8 or UTF-16, with or without a byte order mark."""
    try:
        if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
            raise MalformedInput(f"{path} must be a file of at most {MAX_FILE_BYTES // 2**20} MiB")
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise MalformedInput(f"cannot read {path}: {error.strerror}") from None
    except RecursionError:
        raise MalformedInput(f"{path} is nested deeper than {MAX_NESTING} levels") from None
    except ValueError as error:
        raise MalformedInput(f"{path} is not JSON: {error}") from None
    _check_nesting([value], path)
    return value


def _matches(wire_object: Any, filters: dict[str, Any]) -> bool:
    """What cannot be judged matches, so that the parser gets to name the fault."""
    data = wire_object.get("versioned_object.data") if isinstance(wire_object, dict) else None
    if not isinstance(data, dict):
        return True
    return all(
        key not in data or data[key] in (wanted if isinstance(wanted, list) else [wanted])
        for key, wanted in filters.items()
    )


class SnapshotPart:
    """The base of what a feature adds to a snapshot. Its methods return NotImplemented for others' calls."""

    # The names of its files: those that hold a list, and those that hold a reply for each key.
    lists: tuple[str, ...] = ()
    by_key: tuple[str, ...] = ()

    def record(
        self, method: str, arguments: dict[str, Any], ask: Callable[[], Any], files: dict[str, Any]
    ) -> Any:
        """Make a call with `ask`, keep its reply in `files`, and return it.

        Names that begin with _ are not saved.
        """
        return NotImplemented

    def annotate(self, raw: dict[str, Any], component: ComponentType, data: Any, *, has_exit: bool) -> None:
        """Add to a router of the snapshot, from what the feature has fetched for one of its components."""

    def replay(self, method: str, arguments: dict[str, Any], saved: "SavedReplies") -> Any:
        return NotImplemented


class SavedReplies:
    """Each file is named after its method. All are read at once, so that a bad one stops before any write."""

    _BY_KEY = ("get_agent_gateway_port", "get_ports_by_subnet", "bulk_pull")
    _LISTS = (
        "sync_routers",
        "sync_routers_by_id",
        "get_centralized_router_ids",
        "get_distributed_router_ids",
    )

    def __init__(self, directory: Path, parts: Sequence[SnapshotPart]) -> None:
        if not (directory / "sync_routers.json").exists():
            raise MalformedInput(f"{directory} has no sync_routers.json: name a directory of saved replies")
        manifest = directory / "snapshot.json"
        stated = (
            parse(read_json(manifest), _Manifest, str(manifest)) if manifest.exists() else _Manifest(FORMAT)
        )
        if stated.format != FORMAT:
            raise MalformedInput(f"{manifest}: this l3agent reads format {FORMAT} only; upgrade it")
        self.host, self._parts = stated.host, parts
        self.files: dict[str, Any] = {}
        lists = [*self._LISTS, *(name for part in parts for name in part.lists)]
        for name in (*lists, *self._BY_KEY, *(name for part in parts for name in part.by_key)):
            path = directory / f"{name}.json"
            if path.exists() and name in lists:
                self.files[name] = parse_list(read_json(path), str(path), MAX_ROUTERS)
            elif path.exists():
                self.files[name] = parse(read_json(path), dict[str, Any], str(path))
        self.has_plugin = {"get_centralized_router_ids", "get_distributed_router_ids"} <= self.files.keys()
        self.routers: list[Any] = [*self.files["sync_routers"], *self.files.get("sync_routers_by_id", ())]

    def by_key(self, name: str, key: str) -> Any:
        if key not in self.files.get(name, {}):
            raise NotSaved(f"{name}.json has nothing for {key}")
        return self.files[name][key]

    def _routers(self, ids: Any) -> list[Any]:
        return [
            r for r in self.routers if isinstance(r, dict) and isinstance(r.get("id"), str) and r["id"] in ids
        ]

    def _objects(self, kind: str, filters: dict[str, Any]) -> list[Any]:
        saved = parse_list(self.by_key("bulk_pull", kind), f"bulk_pull.json, {kind}", 100 * MAX_ROUTERS)
        return [item for item in saved if _matches(item, filters)]

    def _component_call(self, method: Method, arguments: dict[str, Any]) -> Any:
        if not self.has_plugin:
            raise Unsupported(method.name)
        side = method.name.split("_")[1]
        listed = self.files[f"get_{side}_router_ids"]
        return self._routers({router_id for router_id in arguments["router_ids"] if router_id in listed})

    def call(self, method: Method, arguments: dict[str, Any], timeout: float | None = None) -> Any:
        if method.namespace:
            return self._component_call(method, arguments)
        match method.name:
            case "sync_routers":
                return self._routers(set(arguments["router_ids"]))
            case "get_agent_gateway_port":
                return self.by_key(method.name, arguments["network_id"])
            case "get_ports_by_subnet":
                return self.by_key(method.name, arguments["subnet_id"])
            case "bulk_pull":
                return self._objects(arguments["resource_type"], arguments["filter_kwargs"])
            case "pull":
                return next(
                    iter(self._objects(arguments["resource_type"], {"id": arguments["resource_id"]})), None
                )
        for part in self._parts:
            if (reply := part.replay(method.name, arguments, self)) is not NotImplemented:
                return reply
        raise NotSaved(f"{method.name} is never saved")
