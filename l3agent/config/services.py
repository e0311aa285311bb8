"""What a config must settle before the firewall or the VPN can take the stock agent's place."""

from collections.abc import Iterator

from l3agent.config.conf import Conf
from l3agent.errors import ConfigError
from l3agent.model import agent_modes

FIREWALL, FIREWALL_LOG, NAT_LOG, VPN = "fwaas_v2", "fwaas_v2_log", "snat_log", "vpnaas"


def extensions(conf: Conf) -> tuple[str, ...]:
    """Those that are to do something."""
    idle = () if conf.fwaas.enabled else (FIREWALL, FIREWALL_LOG)
    return tuple(dict.fromkeys(name for name in conf.agent.extensions if name and name not in idle))


def names_libreswan(conf: Conf) -> bool:
    return any(
        name.endswith(("LibreSwanDriver", "OpenSwanDriver")) for name in conf.vpnagent.vpn_device_driver
    )


def _firewall(conf: Conf) -> Iterator[ConfigError]:
    if conf.fwaas.driver.rpartition(".")[2] not in ("", "iptables_v2", "IptablesFwaasDriver"):
        yield ConfigError(
            f"[fwaas] driver: {conf.fwaas.driver} needs the stock agent", "keep that agent on this host"
        )


def _vpn(conf: Conf) -> Iterator[ConfigError]:
    for name in conf.vpnagent.vpn_device_driver:
        if not name.endswith(("StrongSwanDriver", "LibreSwanDriver", "OpenSwanDriver")):
            yield ConfigError(
                f"[vpnagent] vpn_device_driver: {name} needs the stock agent", "keep that agent on this host"
            )
    if names_libreswan(conf) and not conf.l3agent.vpn_replace_libreswan:
        yield ConfigError(
            "[vpnagent] vpn_device_driver is libreswan's, and l3agent runs strongSwan: "
            "a takeover ends each tunnel once, and negotiates it anew",
            "to accept that, install strongSwan and set [l3agent] vpn_replace_libreswan = true",
        )


def objections(conf: Conf) -> Iterator[ConfigError]:
    names = extensions(conf)
    if FIREWALL in names:
        yield from _firewall(conf)
    elif FIREWALL_LOG in names:
        yield ConfigError(f"[agent] extensions: {FIREWALL_LOG} needs {FIREWALL}", "add that, or remove this")
    if VPN in names and agent_modes.takes_scheduled(conf.agent_mode):
        yield from _vpn(conf)


def check(conf: Conf) -> None:
    for objection in objections(conf):
        raise objection
