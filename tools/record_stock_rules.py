"""Records the iptables commits with which the stock L3 agent's own code builds the tests' routers.

    tools/isolate python -m tools.record_stock_rules

It needs `neutron`, which the functional tests run without. They replay the files that this writes.
"""

import importlib.metadata
import os
import re
import subprocess
import tempfile
import types
from unittest import mock

from neutron.agent.l3 import dvr_edge_router, legacy_router
from neutron.agent.l3.extensions import port_forwarding
from neutron.agent.linux import iptables_manager
from neutron.agent.metadata import driver as metadata
from neutron_lib import constants
from oslo_config import cfg

from l3agent.dataplane.linux import netns
from tests.functional.support import stock
from tests.functional.support.hosts import METADATA_IPV4, METADATA_IPV6
from tests.functional.support.neutron import Neutron


def _forward(manager, router, forwardings):
    extension = port_forwarding.PortForwardingAgentExtension()
    addresses = {ip["id"]: ip["floating_ip_address"] for ip in router.get("_pf_floatingips", ())}
    for fields in forwardings:
        rule = types.SimpleNamespace(**fields | {"floating_ip_address": addresses[fields["floatingip_id"]]})
        extension._rule_apply(manager, rule, rule.id)
    manager.apply()


def _build(router, host, mode, forwardings):
    """The netfilter steps of the stock agent's first pass over a router, in its order."""
    conf = mock.Mock(host=host, agent_mode=mode, metadata_access_mark="0x1", external_ingress_mark="0x2")
    arguments = {
        "agent": mock.Mock(),
        "router_id": router["id"],
        "router": router,
        "agent_conf": conf,
        "interface_driver": mock.Mock(DEV_NAME_LEN=14),
        "use_ipv6": True,
    }
    central = None
    if router["distributed"]:
        info = dvr_edge_router.DvrEdgeRouter(host=host, **arguments)
        info.fip_ns = mock.Mock(get_rtr_ext_device_name=lambda router_id: f"rfp-{router_id}"[:14])
        info.get_external_device_interface_name = lambda _: f"rfp-{router['id']}"[:14]
        if router["gw_port_host"] == host:
            central = iptables_manager.IptablesManager(namespace=f"snat-{router['id']}", use_ipv6=True)
            info.snat_iptables_manager = central
            info._initialize_address_scope_iptables(central)
    else:
        info = legacy_router.LegacyRouter(**arguments)
        central = info.iptables_manager
    gateway = router["gw_port"]
    with info.iptables_manager.defer_apply():
        info._handle_router_snat_rules(gateway, info.get_external_device_name(gateway["id"]))
        info.process_snat_dnat_for_fip()
    info.process_address_scope()
    metadata.apply_metadata_nat_rules(info, mock.Mock(metadata_port=9697, metadata_access_mark="0x1"))
    if central:
        _forward(central, router, forwardings)


def record(router, host, mode, forwardings):
    """Each commit as its namespace, its program, and the lines for `iptables-restore --noflush`."""
    commits = []

    def execute(command, process_input=None, **_):
        namespace, program = command[3], command[4].partition("-")[0]
        if not netns.exists(namespace):
            netns.create(namespace)
        for lines in re.findall(r"^\*.*?^COMMIT$", process_input or "", re.DOTALL | re.MULTILINE):
            commits.append((namespace, program, lines))
        return subprocess.run(command, input=process_input, text=True, check=True, capture_output=True).stdout

    # The chains are named after the running program.
    manager = iptables_manager.IptablesManager
    named = (
        "neutron-l3-agent" if value == iptables_manager.binary_name else value
        for value in manager.__init__.__defaults__
    )
    with (
        mock.patch.object(iptables_manager.linux_utils, "execute", execute),
        mock.patch.object(manager, "random_fully", True),
        mock.patch.object(manager.__init__, "__defaults__", tuple(named)),
    ):
        _build(router, host, mode, forwardings)
    for namespace in netns.names():
        netns.remove(namespace)
    return commits


def main():
    assert os.environ.get("L3AGENT_ISOLATED"), "run this under tools/isolate"
    cfg.CONF([])
    cfg.CONF.set_override("lock_path", tempfile.mkdtemp(dir="/run"), "oslo_concurrency")
    stock.RECORDS.mkdir(exist_ok=True)
    for variant in stock.VARIANTS:
        neutron = Neutron()
        neutron.modes[stock.HOST] = "dvr_snat"
        router = neutron.describe(stock.Scenario(neutron, variant).router, stock.HOST)
        forwardings = [rule["versioned_object.data"] for rule in neutron.objects["PortForwarding"]]
        text = f"# By tools/record_stock_rules.py, with Neutron {importlib.metadata.version('neutron')}.\n"
        for namespace, program, lines in record(router, stock.HOST, "dvr_snat", forwardings):
            text += f"# {namespace} {program}\n{lines}\n"
        text = text.replace(constants.METADATA_V4_IP, METADATA_IPV4).replace(
            constants.METADATA_V6_IP, METADATA_IPV6
        )
        (stock.RECORDS / f"{variant}.rules").write_text(text)


if __name__ == "__main__":
    main()
