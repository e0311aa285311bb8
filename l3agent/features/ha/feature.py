"""The options of HA routers, and what the service may ask about their members.

`routers.gateway` decides which addresses and routes belong to VRRP, as every other feature depends on that.
"""

from typing import Any

from oslo_config import cfg, types

from l3agent.config.settings import Settings, daemons_path, option
from l3agent.features.feature import Feature
from l3agent.model.components import NamespaceId
from l3agent.model.host import HostSettings
from l3agent.model.values import IP, FeatureValue, Tagged, Value
from l3agent.routers.component import RouterComponent
from l3agent.state.dataplane import Question
from l3agent.state.diagnostics import Interface
from l3agent.state.handover import Fitness, Peer, Rejection
from l3agent.state.namespace import Namespace
from l3agent.state.network import Vrrp


def _number(name: str, default: int, text: str) -> Any:
    return option("DEFAULT", default, text, name=f"ha_conntrackd_{name}", min=1)


class VrrpSettings(Settings):
    confs_path: str = option(
        "DEFAULT",
        "$state_path/ha_confs",
        "Where keepalived's configs are.",
        daemons_path,
        name="ha_confs_path",
    )
    auth_type: str = option(
        "DEFAULT", "PASS", "VRRP authentication.", name="ha_vrrp_auth_type", choices=["AH", "PASS"]
    )
    auth_password: str | None = option(
        "DEFAULT",
        None,
        "The VRRP password, on which all members must agree. keepalived uses the first 8 characters, and "
        "none from a ! or a # on. If unset, there is none.",
        name="ha_vrrp_auth_password",
        secret=True,
    )
    advert_int: int = option(
        "DEFAULT",
        2,
        "Seconds between VRRP advertisements. All members must agree.",
        name="ha_vrrp_advert_int",
        min=1,
        max=255,
    )
    fast_advert_int: float | None = option(
        "l3agent",
        None,
        "Seconds between VRRP advertisements, below 1. It selects VRRP version 3, without "
        "authentication: every member of a group must have it, so none can be a stock agent.",
        name="ha_vrrp_fast_advert_int",
        kind=cfg.Opt,
        type=types.Float(min=0.01, max=0.99),
    )
    fast_failover: bool = option(
        "l3agent",
        True,
        "Whether a standby takes over about a second after the active member has gone silent. "
        "Otherwise it waits for VRRP's timeout.",
        name="ha_fast_failover",
    )
    health_check_interval: int = option(
        "DEFAULT",
        0,
        "Seconds between pings to the gateway, whose loss causes a failover. 0 is off.",
        name="ha_vrrp_health_check_interval",
        min=0,
    )

    @property
    def interval(self) -> float:
        """Seconds between adverts. Version 3 counts in hundredths."""
        return max(round(self.fast_advert_int, 2), 0.01) if self.fast_advert_int else self.advert_int


class ConntrackdSettings(Settings):
    enabled: bool | None = option(
        "DEFAULT",
        None,
        "Replicate connections among HA members. If unset, that is done where conntrackd is installed.",
        name="ha_conntrackd_enabled",
    )
    ipv4_mcast_addr: str = option(
        "DEFAULT",
        "225.0.0.50",
        "conntrackd's multicast address. Under [ovs] igmp_snooping_enable, give all hosts one in "
        "224.0.0.0/24, which the switch always floods.",
        name="ha_conntrackd_ipv4_mcast_addr",
        kind=cfg.IPOpt,
        version=4,
    )
    group: int = _number("group", 3780, "conntrackd's first port. Each router adds its VRRP id.")
    hashsize: int = _number("hashsize", 32768, "Buckets in conntrackd's cache.")
    hashlimit: int = _number("hashlimit", 131072, "Most connections in conntrackd's cache.")
    unix_backlog: int = _number("unix_backlog", 20, "Backlog of conntrackd's control socket.")
    socketbuffersize: int = _number("socketbuffersize", 262142, "Bytes of conntrackd's netlink buffer.")
    socketbuffersize_max_grown: int = _number(
        "socketbuffersize_max_grown", 655355, "Bytes that conntrackd's netlink buffer may grow to."
    )
    sndsocketbuffer: int = _number("sndsocketbuffer", 24985600, "Bytes of conntrackd's send buffer.")
    rcvsocketbuffer: int = _number("rcvsocketbuffer", 24985600, "Bytes of conntrackd's receive buffer.")


class VrrpMember(Value, frozen=True):
    """An HA namespace, and the addresses of its router's other members on the HA network."""

    place: Interface
    peers: tuple[IP, ...]


class Handover(Value, frozen=True):
    name: NamespaceId
    vrrp: Vrrp
    # Whether the member then stays out of its group. Otherwise it is a standby.
    drain: bool
    # None leaves the choice to VRRP.
    to: Peer | None = None


class WithLivePeer(Question[list[NamespaceId]], frozen=True):
    """Which of these members have a peer whose keepalived runs?"""

    answer_type = list[NamespaceId]

    members: list[VrrpMember]


class HandOver(Question[dict[NamespaceId, Rejection]], frozen=True):
    """Carry out the orders together. The answer comes when the peers forward, and has the failures."""

    answer_type = dict[NamespaceId, Rejection]

    orders: list[Handover]


class Rehearse(Question[dict[NamespaceId, Fitness]], frozen=True):
    """Make the tests that `HandOver` begins with, and change nothing.

    The answer is the fitness of the member that would take over. It leaves out those that are not active.
    """

    answer_type = dict[NamespaceId, Fitness]

    orders: list[Handover]


class Undrain(Question[bool], frozen=True):
    """Let a member rejoin its group. The answer is whether its keepalived runs now."""

    answer_type = bool

    name: NamespaceId


class Drained(Question[list[NamespaceId]], frozen=True):
    answer_type = list[NamespaceId]


class FitnessChanged(FeatureValue, frozen=True):
    name: NamespaceId
    fitness: Fitness


class HaFeature(Feature[None]):
    name = "ha"
    settings_classes = (VrrpSettings, ConntrackdSettings)
    driver = "l3agent.features.ha.driver:HaDriver"

    def __init__(self, host: HostSettings, conf: cfg.ConfigOpts) -> None:
        super().__init__(host, conf)
        self.fitness: dict[NamespaceId, Fitness] = {}

    def is_on(self) -> bool:
        return True

    def heard(self, message: Tagged) -> None:
        if isinstance(message, FitnessChanged):
            self.fitness[message.name] = message.fitness

    def forget(self, name: NamespaceId) -> None:
        self.fitness.pop(name, None)

    def extend(self, wanted: Namespace, component: RouterComponent, data: None) -> Namespace:
        if not wanted.vrrp:
            return wanted
        port = min(ConntrackdSettings(self.conf).group + wanted.vrrp.vr_id, 65535)
        return wanted.with_boundary(conntrackd_port=port, vr_id=wanted.vrrp.vr_id)
