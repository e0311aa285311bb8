"""Decides a namespace's wanted state, and saves what that came from."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from l3agent.agent.saved_routers import SavedRouters
from l3agent.features.feature import Feature
from l3agent.model.components import NamespaceId
from l3agent.model.host import HostSettings
from l3agent.model.router import FloatingIP, Port
from l3agent.model.values import LeftOut
from l3agent.routers import distributed, screening, segments
from l3agent.routers.component import RouterComponent
from l3agent.state.namespace import Absent, Namespace


@dataclasses.dataclass(frozen=True)
class Decision:
    # A component, or for `fip-` its agent gateway port.
    source: RouterComponent | Port
    wanted: Namespace
    # Those whose status is reported from this namespace.
    floating_ips: tuple[FloatingIP, ...] = ()


@dataclasses.dataclass(frozen=True)
class PassOrder:
    name: NamespaceId
    # What to decide from. None keeps `last` up.
    source: RouterComponent | Port | Absent | None
    last: Decision | None


def decide(source: RouterComponent | Port, host: HostSettings, features: Sequence[Feature[Any]]) -> Decision:
    if isinstance(source, Port):
        wanted = distributed.shared_fip_namespace(source, host)
        for feature in features:
            wanted = feature.extend_fip_namespace(wanted)
        return Decision(source, wanted)
    info, left_out = screening.screen(source.info)
    screened = replace(source, info=info)
    # Their NAT stays, as a route that the agent knows nothing of may bring them here.
    left_out += [LeftOut("floating IP", ip.id, reason) for ip, reason in segments.unreachable(screened)]
    wanted, floating_ips = screened.namespace().leaving_out(left_out), source.reported_floating_ips()
    for feature in features:
        wanted = feature.extend(wanted, screened, info.features.get(feature.name))
        floating_ips += feature.floating_ips(screened)
    return Decision(source, wanted, tuple(floating_ips))


class Decider:
    def __init__(
        self, host: HostSettings, features: Sequence[Feature[Any]], saved: SavedRouters | None
    ) -> None:
        self._host, self._features, self._saved = host, features, saved

    def decide(self, order: PassOrder) -> Decision | Exception | None:
        """The namespace's decision, or why none can be made. None if there is nothing to decide from."""
        name, source = order.name, order.source
        if isinstance(source, Absent):
            if self._saved:
                self._saved.remove(name)
            for feature in self._features:
                feature.forget(name)
        if source is None or isinstance(source, Absent):
            return None
        if order.last and order.last.source == source:
            return order.last
        try:
            decision = decide(source, self._host, self._features)
        except Exception as error:
            return error
        if (
            self._saved
            and isinstance(source, RouterComponent)
            and not self._saved.save(name, source.type, source.info)
        ):
            return dataclasses.replace(decision, wanted=replace(decision.wanted, has_outdated_file=True))
        return decision
