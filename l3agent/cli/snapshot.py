"""`l3agent snapshot`: save the server's replies for `plan` and `apply`. It makes only calls that read."""

import contextlib
import datetime
import functools
import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import l3agent
from l3agent import loading
from l3agent.agent.fetcher import AgentGateways, RouterDetails
from l3agent.cli import invocation, output
from l3agent.cli.arguments import new_parser
from l3agent.config.settings import host_settings
from l3agent.dataplane.linux import netns
from l3agent.errors import L3AgentError, MalformedInput, Unknown, one_line
from l3agent.features import registry
from l3agent.features.feature import Feature
from l3agent.model.components import QUERIED_TYPES, NamespaceId
from l3agent.model.host import HostSettings
from l3agent.model.router import Router, parse_router, parse_router_id
from l3agent.routers.component import component_here
from l3agent.routers.distributed import external_network
from l3agent.rpc import saved
from l3agent.rpc.client import CommandRpcClient
from l3agent.rpc.plugin_api import BatchCalls, PluginApi
from l3agent.rpc.transport import Method, NotSaved, Transport

_BATCH = 64
# Free-form fields could hold anything, and nothing reads them.
_SECRET = re.compile(r"password|secret|token|_key$|^psk$|profile$|vif_details$|^description$", re.IGNORECASE)
_DESCRIPTION = """Save what the server says of this host's routers, for `l3agent plan` and `l3agent apply`.

It works beside either agent or none. It schedules no router, creates no port and saves no secret.
Only its owner can read the directory, because that holds names and addresses."""


def scrubbed(value: Any) -> Any:
    if isinstance(value, list):
        return [scrubbed(item) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {key: scrubbed(item) for key, item in value.items() if not _SECRET.search(key)}
    if "configurations" in kept:
        settings, kept["configurations"] = kept["configurations"], {}
        with contextlib.suppress(ValueError, LookupError, TypeError):
            settings = json.loads(settings) if isinstance(settings, str) else settings
            kept["configurations"] = {"agent_mode": settings["agent_mode"]}
    return kept


class _Recorder:
    """A transport that keeps the details which routers need. It never asks for a port to be made."""

    def __init__(self, transport: Transport, files: dict[str, Any]) -> None:
        self._transport, self._files, self._parts = transport, files, registry.snapshot_parts()
        self.subnets: dict[str, Any] = {}
        self.objects: dict[str, dict[str, Any]] = {}
        self.gateways: dict[str, Any] = {}

    def call(self, method: Method, arguments: dict[str, Any], timeout: float | None = None) -> Any:
        if method.name == "get_agent_gateway_port":
            if arguments["network_id"] not in self.gateways:
                raise NotSaved(
                    f"no reply has this host's fg- port on network {arguments['network_id']}: "
                    "plan and apply will leave the routers' links into it as they are"
                )
            return self.gateways[arguments["network_id"]]
        ask = functools.partial(self._transport.call, method, arguments, timeout)
        for part in self._parts:
            if (reply := part.record(method.name, arguments, ask, self._files)) is not NotImplemented:
                return reply
        reply = ask()
        if method.name == "get_ports_by_subnet":
            self.subnets[arguments["subnet_id"]] = reply
        elif method.name in ("pull", "bulk_pull"):
            items = filter(None, reply if isinstance(reply, list) else [reply])
            known = self.objects.setdefault(arguments["resource_type"], {})
            for item in items:
                data = item.get("versioned_object.data", {}) if isinstance(item, dict) else {}
                known[data.get("id") or json.dumps(item, sort_keys=True)] = item
        return reply


def _by_id(routers: Iterable[Any]) -> dict[str, Any]:
    return {parse_router_id(raw): raw for raw in routers}


def _routers(server: PluginApi, known: set[str], timeout: float) -> dict[str, Any]:
    routers = _by_id(server.sync_classic(None, timeout).routers)
    if missing := sorted(known - routers.keys()):
        # The list lacks a migration's target, and a router that is here for a scheduled one's sake.
        anchors = [id_ for id_, raw in routers.items() if raw.get("distributed") and raw.get("gw_port")]
        routers = _by_id(server.sync_classic([*missing, *anchors], timeout).routers) | routers
    return routers


def collect(
    transport: Transport,
    host: HostSettings,
    features: Sequence[Feature[Any]],
    known: set[str],
    timeout: float,
    progress: Callable[[int, int], None],
) -> tuple[dict[str, Any], list[str]]:
    """Returns the files' contents by name, and notes. `known` routers are asked for by id too."""
    taken_at = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    files: dict[str, Any] = {
        "snapshot": {
            "format": saved.FORMAT,
            "l3agent": l3agent.__version__,
            "host": host.name,
            "taken_at": taken_at,
        }
    }
    recorder, fields = _Recorder(transport, files), registry.router_fields()
    server = PluginApi(recorder, host.name)
    ids = (server.component_ids(schedule=False) if server.has_plugin() else None) or {}
    raws = _routers(server, known.union(*ids.values()), timeout)
    for side, listed in ids.items():
        if missing := [router_id for router_id in listed if router_id not in raws]:
            raws |= _by_id(server.sync_components(side, missing, timeout).routers)

    routers: list[Router] = []
    notes = []
    for raw in raws.values():
        try:
            routers.append(parse_router(raw, fields))
        except MalformedInput as error:
            notes.append(one_line(error))
        else:
            recorder.gateways |= {p["network_id"]: p for p in raw.get("_floatingip_agent_interfaces", ())}
    for start in range(0, len(routers), _BATCH):
        batch = routers[start : start + _BATCH]
        calls = BatchCalls(server, [router.id for router in batch])
        details = RouterDetails(calls, host, features, AgentGateways())
        for router in batch:
            for side in QUERIED_TYPES:
                if kind := component_here(router, side, host, from_plugin=router.id in ids.get(side, ())):
                    info, troubles, _ = details.gather(router, kind, None, in_full=True)
                    for trouble in troubles:
                        if not isinstance(trouble, Unknown | MalformedInput):
                            raise trouble
                        notes.append(one_line(trouble))
                    has_exit = bool(external_network(router, host))
                    for feature in features:
                        if feature.snapshot and (data := info.features.get(feature.name)):
                            feature.snapshot.annotate(raws[router.id], kind, data, has_exit=has_exit)
        progress(start + len(batch), len(routers))
    files |= {
        "sync_routers": list(raws.values()),
        "get_ports_by_subnet": recorder.subnets,
        "get_agent_gateway_port": recorder.gateways,
        "bulk_pull": {kind: list(items.values()) for kind, items in recorder.objects.items()},
        **{f"get_{side}_router_ids": listed for side, listed in ids.items()},
    }
    kept = {name: file for name, file in files.items() if not name.startswith("_")}
    return scrubbed(kept), list(dict.fromkeys(notes))


def check_target(directory: Path) -> None:
    try:
        if directory.exists() and any(directory.iterdir()):
            raise L3AgentError(f"{directory} is not empty", "name a new directory")
    except OSError as error:
        raise L3AgentError(f"cannot use {directory}: {error.strerror}") from None


def write(directory: Path, files: dict[str, Any]) -> None:
    """All or nothing, and for its owner alone."""
    target = directory.resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=target.parent, prefix=".snapshot-"))
        try:
            for name, content in files.items():
                (draft / f"{name}.json").write_text(json.dumps(content, indent=1) + "\n")
            draft.rename(target)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    except OSError as error:
        raise L3AgentError(f"cannot write {directory}: {error.strerror}") from None


def main(argv: list[str]) -> int:
    parser = new_parser("snapshot", _DESCRIPTION, "l3agent snapshot /var/tmp/net1")
    parser.add_argument("directory", metavar="DIR", type=Path, help="a new or empty directory")
    arguments = parser.parse_args(argv)

    check_target(arguments.directory)
    conf = loading.load(invocation.choose(arguments.config).config)
    rpc = CommandRpcClient(conf)
    output.say(f"asking the server through {rpc.reach_broker()}")
    here = {name.owner_id for name in NamespaceId.among(netns.names()) if not name.is_fip}
    files, notes = collect(
        rpc,
        host := host_settings(conf),
        registry.enabled(host, conf),
        here,
        rpc.max_timeout,
        lambda done, total: output.say(f"{done} of {total} routers"),
    )
    write(arguments.directory, files)
    count = len(files["sync_routers"])
    if arguments.json:
        output.print_json({"directory": str(arguments.directory), "routers": count, "notes": notes})
        return 0
    output.print_labelled("note:", notes)
    print(output.printable(f"saved {count} routers of host {conf.host} in {arguments.directory}"))
    return 0
