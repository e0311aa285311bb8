"""Run Neutron's OVS agent, with one race mended. A script for its own Python; takes the agent's flags.

The agent hears of a new port from `ovsdb-client`, and then looks it up in a replica that can lag behind. If
the replica has no ofport yet, Neutron 29 logs that it will try again, and never does. The port then stays on
the dead VLAN, whichever L3 agent plugged it.
"""

import importlib.metadata

# The entry point comes first, as older releases patch the standard library for eventlet.
(entry_point,) = importlib.metadata.entry_points(group="console_scripts", name="neutron-openvswitch-agent")
main = entry_point.load()

from neutron.plugins.ml2.drivers.openvswitch.agent.ovs_neutron_agent import OVSNeutronAgent  # noqa: E402

treat_once = OVSNeutronAgent.treat_vif_port


def treat_until_it_has_an_ofport(agent, vif_port, *details):  # type: ignore[no-untyped-def]
    if not vif_port.ofport:
        agent.updated_ports.add(vif_port.vif_id)
    return treat_once(agent, vif_port, *details)


OVSNeutronAgent.treat_vif_port = treat_until_it_has_an_ofport
main()
