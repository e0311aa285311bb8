"""Conntrack helpers: the kernel follows protocols such as FTP through a router's NAT."""

import re
from collections.abc import Iterator
from typing import ClassVar

from l3agent.errors import L3AgentError, ServerUnreachable
from l3agent.features.feature import Feature
from l3agent.model.components import ComponentType
from l3agent.model.parsing import VersionedObject
from l3agent.model.router import Router
from l3agent.model.values import Label, PortNumber, Resource, Text
from l3agent.routers.component import RouterComponent
from l3agent.rpc.plugin_api import BatchCalls
from l3agent.rpc.transport import NotSaved, pushes_of
from l3agent.state.diagnostics import KernelNeed
from l3agent.state.feature_table import CtHelper, FilterChain, NamedSet, TablePart
from l3agent.state.namespace import Namespace

_AFTER_CONNTRACK = -155
_HELPER_NAME = re.compile(r"[A-Za-z0-9_.-]{1,15}")


class ConntrackHelper(VersionedObject, frozen=True):
    resource_type: ClassVar[str] = "ConntrackHelper"
    resource_version: ClassVar[str] = "1.0"

    id: Text
    router_id: Text
    protocol: Label
    port: PortNumber
    helper: Label

    @property
    def resource(self) -> Resource:
        return Resource("conntrack helper", self.id)

    @property
    def why_invalid(self) -> str | None:
        if self.protocol.lower() not in ("tcp", "udp"):
            return "helpers exist only for tcp and udp"
        # The operator chooses the names that Neutron accepts.
        return None if _HELPER_NAME.fullmatch(self.helper) else f"Linux has no helper {self.helper!r}"


ConntrackHelpers = tuple[ConntrackHelper, ...]


def table_part(helper: str, protocol: str, port: int, resource: Resource | None = None) -> TablePart:
    label, name = f"conntrack helper {helper} on {protocol} {port}", f"helper_{protocol}_{helper}"
    rule = f'{protocol} dport @{name} ct helper set "{name}"'
    return TablePart(
        label,
        (FilterChain("assign_helpers", (rule,), "prerouting", _AFTER_CONNTRACK),),
        (NamedSet(name, "inet_service", ((str(port), ""),)),),
        (CtHelper(name, helper, "tcp" if protocol == "tcp" else "udp"),),
        resource,
    )


class ConntrackHelperFeature(Feature[ConntrackHelpers]):
    name = "conntrack_helper"
    extensions = ("conntrack_helper",)
    topics = (pushes_of(ConntrackHelper),)
    saved_as = ConntrackHelpers

    def fetch(
        self, calls: BatchCalls, router: Router, component: ComponentType, current: ConntrackHelpers | None
    ) -> ConntrackHelpers:
        if component is ComponentType.DISTRIBUTED:
            return ()
        if current is not None:
            return current
        try:
            found = calls.pull_all(ConntrackHelper, router_id=calls.router_ids)
        except (NotSaved, ServerUnreachable):
            raise
        except L3AgentError:
            # Another router's object may be the bad one.
            found = calls.pull_all(ConntrackHelper, router_id=[router.id])
        return tuple(helper for helper in found if helper.router_id == router.id)

    def extend(
        self, wanted: Namespace, component: RouterComponent, data: ConntrackHelpers | None
    ) -> Namespace:
        helpers = sorted(data or (), key=lambda item: (item.helper, item.protocol, item.port))
        parts = (
            table_part(str(item.helper), item.protocol.lower(), item.port, item.resource)
            for item in helpers
            if not item.why_invalid
        )
        wanted = wanted.leaving_out(
            item.resource.left_out(why) for item in helpers if (why := item.why_invalid)
        )
        return wanted.with_table(self.name, parts, provisional=data is None)

    def size(self, data: ConntrackHelpers) -> int:
        return len(data)

    def kernel_needs(self) -> Iterator[KernelNeed]:
        helper = CtHelper("a_helper", "ftp", "tcp")
        yield KernelNeed.of_rule("conntrack helpers", "continue", "nf_conntrack_ftp and its like", helper)
