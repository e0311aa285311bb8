"""Which of Tempest's tests run. left_out.txt names the others."""

from pathlib import Path
from typing import NamedTuple

PLUGIN = "neutron_tempest_plugin"


class Suite(NamedTuple):
    modules: list[str]
    hosts: tuple[str, ...]
    # The server's `router_distributed`, which decides the kind of most routers that the tests make.
    distributed: bool = True
    has_vms: bool = True


def _under(package, names):
    return [f"{package}.{name}" for name in names.split()]


_API = [
    *_under(
        "tempest.api.network",
        """test_routers test_routers_negative test_floating_ips test_floating_ips_negative
        test_agent_management_negative admin.test_routers admin.test_routers_dvr admin.test_routers_negative
        admin.test_floating_ips_admin_actions admin.test_external_network_extension
        admin.test_external_networks_negative""",
    ),
    *_under(
        f"{PLUGIN}.api",
        """test_routers test_routers_negative test_router_interface_fip test_floating_ips
        test_floating_ips_negative test_port_forwardings test_port_forwarding_negative test_conntrack_helper
        test_ndp_proxy test_ndp_proxy_negative test_availability_zones admin.test_routers_ha
        admin.test_l3_agent_scheduler admin.test_agent_management admin.test_agent_availability_zone
        admin.test_floating_ips_admin_actions""",
    ),
    *_under(PLUGIN, "fwaas.api.test_fwaasv2_extensions vpnaas.api.test_vpnaas"),
]
_FIREWALL = f"{PLUGIN}.fwaas.scenario.test_fwaas_v2"
_SCENARIOS = [
    *_under(
        f"{PLUGIN}.scenario",
        """admin.test_floatingip test_basic test_connectivity test_dvr test_floatingip test_ipv6
        test_migration test_port_forwardings""",
    ),
    "tempest.scenario.test_network_v6",
    f"{PLUGIN}.vpnaas.scenario.test_vpnaas",
    _FIREWALL,
]

SUITES = {
    "api": Suite(_API, ("net1", "net2"), has_vms=False),
    "scenario": Suite(_SCENARIOS, ("net1", "net2", "cmp1", "cmp2")),
    "legacy": Suite([_FIREWALL], ("net1", "cmp1"), distributed=False),
}


def left_out(suite):
    """The names that left_out.txt has for this suite. Each stands for the tests whose ids begin with it."""
    lines = Path(__file__).with_name("left_out.txt").read_text().splitlines()
    entries = (line.split() for line in lines if line and not line.startswith("#"))
    return [name for listed, name in entries if listed == suite]
