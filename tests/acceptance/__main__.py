"""Usage: python -m tests.acceptance SUITE STESTR_COMMAND...

Build a lab for one suite of suites.py, or use the standing one, and run the command with Tempest's config.
"""

import os
import subprocess
import sys
from pathlib import Path

from lab import config, fabric, keystone, services
from lab.cloud import DIRECTORY_VARIABLE, Lab
from lab.waiting import wait_equal
from tests.acceptance.suites import SUITES
from tests.fullstack import base
from tests.fullstack.tenants import EXTERNAL_IPV6, UPSTREAM

PLUGIN = "l3agent-router"
# Tempest takes a port's first address for IPv4, and Neutron sorts them as text.
EXTERNAL_IPV4 = "198.51.100.0/24"
EXTENSIONS = "port_forwarding,fip_qos,gateway_ip_qos,ndp_proxy,conntrack_helper,fwaas_v2,vpnaas"


def build(lab, suite):
    """Returns the external network."""
    server = dict(services.server(PLUGIN))
    server["DEFAULT"] |= {"router_distributed": suite.distributed}
    if lab.control.booted:
        lab.server.use(PLUGIN, server)
        lab.wipe()
    else:
        lab.start(PLUGIN, server, keystone=True)
    for host in lab.use_hosts(suite.hosts, extra=services.agent(lab.directory / "etc", EXTENSIONS)):
        host.wait_ready()
    # Tempest needs both the APIs on loopback and the floating IPs.
    if "ext" not in [link["ifname"] for link in lab.control.netns.show("link")]:
        fabric.wire("control", lab.control.netns, "ext")
        lab.control.netns.ip(
            "address add 203.0.113.2/24 dev ext", f"route add {EXTERNAL_IPV4} via {UPSTREAM}"
        )
        lab.outside.sysctl({"net/ipv4/ip_forward": 1})
    external = lab.api.external_network(EXTERNAL_IPV6)
    # Only then does Tempest put a server there. The lab's need no DHCP.
    lab.api.subnet(external, EXTERNAL_IPV4, enable_dhcp=True)
    return external


def tempest_config(lab, suite, external):
    admin = {f"admin_{key}": keystone.ADMINISTRATOR[key] for key in ("username", "password", "project_name")}
    absent = dict.fromkeys(("glance", "cinder", "swift"), False)
    return {
        "DEFAULT": {"log_file": lab.directory / "log/tempest.log", "debug": True},
        "oslo_concurrency": {"lock_path": "/run"},
        "auth": {**admin, "admin_domain_name": "Default", "create_isolated_networks": False},
        "identity": {"uri_v3": keystone.URL, "region": keystone.REGION},
        "service-clients": {"http_timeout": 180},
        "service_available": {"neutron": True, "nova": suite.has_vms, **absent},
        "network": {
            "public_network_id": external["id"],
            "floating_network_name": external["name"],
            "build_timeout": 120,
        },
        # Otherwise it would run the tests of extensions that are off.
        "network-feature-enabled": {
            "ipv6_subnet_attributes": True,
            "api_extensions": ",".join(e["alias"] for e in lab.api.find("extensions")),
        },
        "neutron_plugin_options": {
            "l3_agent_mode": "dvr_snat",
            "agent_availability_zone": "nova",
            "available_type_drivers": "flat,vlan,vxlan",
            "global_ip_address": fabric.OUTSIDE_IPV4,
            # It decides which flags netcat gets.
            "default_image_is_advanced": True,
            "snat_rules_apply_to_nested_networks": True,
        },
        "compute": {"flavor_ref": "none", "image_ref": "none"},
        "compute-feature-enabled": {"console_output": False},
        "validation": {"image_ssh_user": "root", "ssh_timeout": 120, "ping_timeout": 120},
    }


def main(name, *command):
    standing = os.environ.get(DIRECTORY_VARIABLE)
    lab, suite = Lab(Path(standing)) if standing else base.new_lab(), SUITES[name]
    external = build(lab, suite)
    path = config.write(lab.directory / "etc/tempest.conf", tempest_config(lab, suite, external))
    environment = {
        DIRECTORY_VARIABLE: str(lab.directory),
        "TEMPEST_SUITE": name,
        "TEMPEST_CONFIG_DIR": str(path.parent),
        "TEMPEST_CONFIG": path.name,
        # The workers are to share the lab's namespaces.
        "PYTHON": sys.executable,
        "PYTHONWARNINGS": "ignore",
        "no_proxy": "*",
    }
    status = subprocess.run(command, env=os.environ | environment).returncode
    lab.wipe()
    wait_equal({}, lambda: base.leftovers(lab.hosts), "the hosts to be empty")
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
