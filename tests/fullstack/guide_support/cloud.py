"""The guide's cloud: hosts that look like a distribution's, with the stock agent, and three routers."""

import functools
import json
import shlex
from pathlib import Path

from lab import config, probes, services
from lab.api import L3_AGENT, OVS_AGENT, upper_pool
from lab.fabric import OUTSIDE_IPV4
from lab.release import VENV
from lab.waiting import wait_equal, wait_for
from tests.fullstack.base import together

MODES = {"net1": "dvr_snat", "net2": "dvr_snat", "net3": "dvr_snat", "cmp1": "dvr"}
EXTENSIONS = "fwaas_v2,vpnaas"
# Neutron's defaults, where the lab has others.
SERVER = {"agent_down_time": 75}
AGENT = {"report_interval": 30}

# Each machine's changes stay in its own mount namespace. The agent's user must get through /root, where the
# checkout or Python may be.
_OWN_FILES = """
set -e
mkdir /run/lab && mount --bind "$1" /run/lab
for path in /etc /opt /root /usr/local/bin /var/tmp; do
  mkdir -p /run/upper$path /run/work$path
  mount -t overlay -o lowerdir=$path,upperdir=/run/upper$path,workdir=/run/work$path lab $path
done
mount --move /run/lab "$1"
chmod 1777 /var/tmp
cat /run/hosts >/etc/hosts
: >/run/resolv.conf && ln -sf /run/resolv.conf /etc/resolv.conf
ln -s "$1/log/$(hostname)-l3agent.log" /var/log/units.log
rm -rf /etc/neutron /etc/openstack /opt/l3agent
mkdir -p /etc/neutron /etc/openstack /opt/l3agent/bin
ln -sf "$2"/bin/{l3agent,openstack,privsep-helper,neutron-*} /usr/local/bin/
ln -s "$2/bin/l3agent" /opt/l3agent/bin/
ln -sf "$3" /usr/local/bin/systemctl
"""
# What the packages of Neutron's agents leave on a host.
_PACKAGES = """
set -e
id neutron || useradd --system --user-group --home-dir /var/lib/neutron neutron
mkdir -p /var/log/neutron
chown -R neutron: /var/lib/neutron /var/log/neutron
cp -r "$1"/etc/neutron/rootwrap.{conf,d} /etc/neutron/
echo "neutron ALL = (root) NOPASSWD: /usr/local/bin/neutron-rootwrap /etc/neutron/rootwrap.conf *" |
  install -m 440 /dev/stdin /etc/sudoers.d/neutron
"""
_STOCK_UNIT = """[Service]
User=neutron
ExecStart=/usr/local/bin/neutron-l3-agent --config-file /etc/neutron/neutron.conf \
--config-file /etc/neutron/l3_agent.ini
"""


def shell(machine, line):
    """The command that runs a line as root's shell would on that machine, with both outputs in one."""
    environment = ["OS_CLOUD=admin", "no_proxy=*", "HOME=/root", "PYTHONWARNINGS=ignore"]
    path = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
    return machine.command(
        "env", "-i", path, *environment, "bash", "-o", "pipefail", "-c", f"exec 2>&1; {line}"
    )


class Cloud:
    """`web` is DVR HA and `mail` is HA, both active on net1. `shop` is a legacy router there."""

    def __init__(self, lab):
        self.lab, self.api = lab, lab.api
        self.routers, self.vms, self.networks = {}, {}, {}

    def build(self):
        lab, extra = self.lab, services.server("router")
        lab.use_keystone()
        lab.server.use("router", {**extra, "DEFAULT": extra["DEFAULT"] | SERVER})
        self._own_files(lab.control)
        lab.control.path("/etc/neutron/neutron.conf").write_text(lab.server.config_file.read_text())
        clouds = {"clouds": {"admin": json.loads(lab.clouds_yaml.read_text())["clouds"]["lab"]}}
        lab.control.path("/etc/openstack/clouds.yaml").write_text(json.dumps(clouds))
        together(*(functools.partial(self.add_stock_host, name) for name in ("net1", "net2", "cmp1")))

        self.external = self.api.external_network(name="public")
        self.api.subnet(self.external, "203.0.113.0/24", **upper_pool("203.0.113.0/24"))
        self._add_router("web", 1, distributed=True, ha=True)
        self._add_router("mail", 2, ha=True)
        self._add_router("shop", 3)
        self._add_firewall("shop")
        self.wait_working()
        for router in (self.routers["web"], self.routers["mail"]):
            if self.api.hosting(router).get("net1") != "active":
                self.api.schedule(router, "net1")
                wait_for(lambda r=router: self.api.hosting(r)["net1"] == "active", "net1 to take over")
            self.api.schedule(router, "net1", "net2")
        self.wait_standbys()

    def _own_files(self, machine):
        systemctl = Path(__file__).with_name("systemctl.py")
        machine.run("bash", "-c", _OWN_FILES, "bash", self.lab.directory, VENV, systemctl)

    def add_host(self, name):
        """A host with the Open vSwitch agent and the L3 agent's config."""
        host = self.lab.host(name)
        host.build()
        self._own_files(host)
        host.start_ovs_agent({"agent": AGENT})
        host.run("bash", "-c", _PACKAGES, "bash", VENV)
        root_helper = "sudo neutron-rootwrap /etc/neutron/rootwrap.conf"
        common = {
            "DEFAULT": {"host": name, "transport_url": config.TRANSPORT_URL},
            "oslo_concurrency": {"lock_path": "/var/lib/neutron/lock"},
            "agent": {"root_helper": root_helper},
            "ovs": {"datapath_type": "netdev", "ovsdb_timeout": 60},
        }
        config.write(host.path("/etc/neutron/neutron.conf"), common)
        self.configure(name)
        wait_for(lambda: host.ovs_agent.check() and self.api.agent(name, OVS_AGENT), f"{name}'s OVS agent")
        return host

    def configure(self, name, extensions=EXTENSIONS):
        host = self.lab.host(name)
        services.userspace_esp(host.path("/etc/neutron"))
        options = {
            "DEFAULT": {"agent_mode": MODES[name], "interface_driver": "openvswitch"},
            "agent": {"extensions": extensions},
            "fwaas": {"enabled": True, "driver": "iptables_v2"},
            "vpnagent": {"vpn_device_driver": services.STRONGSWAN_DRIVER},
            "strongswan": {"default_config_area": "/etc/neutron/strongswan.d"},
            "network_log": {"local_output_log_base": "/var/log/neutron/nat.log"},
            "l3agent": config.l3_agent(MODES[name])["l3agent"],
        }
        config.write(host.path("/etc/neutron/l3_agent.ini"), options)

    def add_stock_host(self, name):
        host = self.add_host(name)
        host.path("/etc/systemd/system/neutron-l3-agent.service").write_text(_STOCK_UNIT)
        self.systemctl(name, "start neutron-l3-agent")
        wait_for(lambda: self.api.agent(name, L3_AGENT), f"the stock agent of {name}")

    def systemctl(self, name, words):
        self.lab.host(name).run("/usr/local/bin/systemctl", *shlex.split(words))

    def _add_router(self, name, number, **kind):
        """Its gateway is 203.0.113.N0. 10.N.0.11 has the floating IP 203.0.113.N1, and 10.N.0.12 has none."""
        api, cidr = self.api, f"10.{number}.0.0/24"
        network = self.networks[name] = api.network(name)
        api.subnet(network, cidr, **upper_pool(cidr))
        for index in (1, 2):
            fixed = [{"ip_address": f"10.{number}.0.1{index}"}]
            self.vms[name, index] = self.lab.vm(f"{name}-{index}", network, "cmp1", fixed_ips=fixed)
        router = api.router(
            name, None, [network], host=None if kind else "net1", admin_state_up=False, **kind
        )
        fixed = [{"ip_address": f"203.0.113.{number}0"}]
        gateway = {"network_id": self.external["id"], "external_fixed_ips": fixed}
        api.update("routers", router["id"], external_gateway_info=gateway)
        api.floating_ip(self.external, self.vms[name, 1].id, floating_ip_address=f"203.0.113.{number}1")
        self.routers[name] = api.update("routers", router["id"], admin_state_up=True)

    def _add_firewall(self, name):
        """It lets in pings and HTTPS, names SSH to refuse it, and lets everything out."""

        def policy(*rules):
            ids = [self.api.create("fwaas/firewall_rules", **rule)["id"] for rule in rules]
            return self.api.create("fwaas/firewall_policies", firewall_rules=ids)["id"]

        (port,) = self.api.find(
            "ports", device_id=self.routers[name]["id"], network_id=self.networks[name]["id"]
        )
        self.api.create(
            "fwaas/firewall_groups",
            name=name,
            ports=[port["id"]],
            ingress_firewall_policy_id=policy(
                {"name": "https", "action": "allow", "protocol": "tcp", "destination_port": "443"},
                {"name": "no-ssh", "action": "deny", "protocol": "tcp", "destination_port": "22"},
                {"name": "ping", "action": "allow", "protocol": "icmp"},
            ),
            egress_firewall_policy_id=policy({"name": "all", "action": "allow"}),
        )

    def add_vpn(self, keys):
        """Between two routers, each with its key. Returns the connections."""
        api, policy = self.api, {"auth_algorithm": "sha256", "pfs": "group14"}
        ike = api.create("vpn/ikepolicies", ike_version="v2", **policy)
        ipsec = api.create("vpn/ipsecpolicies", **policy)
        connections = []
        for near, far in (keys, reversed(keys)):
            number = list(self.routers).index(far) + 1
            local = api.create("vpn/endpoint-groups", type="subnet", endpoints=self.networks[near]["subnets"])
            peer = api.create("vpn/endpoint-groups", type="cidr", endpoints=[f"10.{number}.0.0/24"])
            connection = api.create(
                "vpn/ipsec-site-connections",
                name=f"to-{far}",
                vpnservice_id=api.create("vpn/vpnservices", router_id=self.routers[near]["id"])["id"],
                ikepolicy_id=ike["id"],
                ipsecpolicy_id=ipsec["id"],
                local_ep_group_id=local["id"],
                peer_ep_group_id=peer["id"],
                peer_address=f"203.0.113.{number}0",
                peer_id=f"203.0.113.{number}0",
                psk=keys[near],
            )
            connections.append(connection)
        return connections

    def wait_working(self):
        """Until each VM reaches the outside under its own public address."""
        expected = {
            (name, index): f"203.0.113.{number}{index % 2}"
            for number, name in enumerate(self.routers, 1)
            for index in (1, 2)
        }
        wait_equal(
            expected,
            lambda: {
                key: probes.tcp_source(vm, self.lab.outside, OUTSIDE_IPV4) for key, vm in self.vms.items()
            },
            "traffic to flow",
        )
        self.lab.wait_settled()

    def wait_standbys(self):
        """Until each HA router has two members that speak VRRP."""

        def ready(name, prefix):
            router = self.routers[name]
            states, namespace = self.api.hosting(router), f"{prefix}-{router['id']}"
            hosts = [host for host in map(self.lab.host, states) if namespace in host.namespaces()]
            sockets = [host.namespace(namespace).run("cat", "/proc/net/raw") for host in hosts]
            return {*states.values()} == {"active", "standby"} and sum(":0070 " in s for s in sockets) == 2

        wait_for(lambda: ready("web", "snat") and ready("mail", "qrouter"), "the standbys", timeout=400)
        self.lab.wait_settled()
