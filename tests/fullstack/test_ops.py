"""The agent as it is installed: unprivileged, with the shipped unit's command and sudoers line."""

import contextlib
import datetime
import json
import re
import shlex
import socket
import sys
import urllib.request
from pathlib import Path

from lab import probes
from lab.api import gateway_address
from lab.release import L3AGENT_VENV
from lab.traffic import Pinger
from lab.waiting import wait_equal, wait_for
from tests.fullstack import base

ROOT = Path(__file__).resolve().parents[2]
UID = 64123
PORT, MOST_CONNECTIONS = 9102, 50
ON_CALL = f"""
[agent]
extensions = snat_log
[network_log]
local_output_log_base = /var/lib/neutron/nat.log
[l3agent]
metrics_port = {PORT}
max_connections_per_address = {MOST_CONNECTIONS}
traffic_counters = true
"""

# In a mount namespace of its own, so that the lab's host keeps its /etc and /opt.
INSTALL = f"""
set -e
mkdir -p /run/ops/opt/l3agent /run/ops/source
for each in /opt/*/; do
  [ -d "$each" ] && [ "$each" != /opt/l3agent/ ] || continue
  mkdir -p "/run/ops$each" && mount --rbind "$each" "/run/ops$each"
done
mount --bind {L3AGENT_VENV} /run/ops/opt/l3agent
mount --bind {ROOT} /run/ops/source
mount --rbind /run/ops/opt /opt
mount --bind /run/ops/etc /etc
# An interpreter in root's home is out of the user's reach. An empty home gets only what the agent runs from.
mkdir -p /run/ops/home
for each in {sys.base_prefix} {L3AGENT_VENV} {ROOT}; do
  case $each in /root/*)
    mkdir -p "/run/ops/home/${{each#/root/}}" && mount --bind "$each" "/run/ops/home/${{each#/root/}}"
  esac
done
mount --rbind /run/ops/home /root
cd /
exec setpriv --reuid {UID} --regid {UID} --clear-groups env HOME=/var/lib/neutron TMPDIR=/tmp \\
  PYTHONPATH=/run/ops/source PYTHONDONTWRITEBYTECODE=1 "$@"
"""
# The scripts of a virtual environment name the place where it was made.
L3AGENT = ["/opt/l3agent/bin/python", "-m", "l3agent"]


def as_neutron(*command):
    return ["unshare", "--mount", "--propagation", "unchanged", "sh", "-c", INSTALL, "sh", *command]


class InstalledTest(base.ScenarioTestCase):
    hosts = ("net1", "net2")

    @classmethod
    def build(cls, lab):
        api = lab.api
        cls.external = api.external_network("203.0.113.0/24")
        cls.network = api.network("ops", "10.1.0.0/24")
        cls.router = api.router("web", cls.external, [cls.network], ha=True)
        cls.vm, cls.noisy = (lab.vm(name, cls.network, "net1") for name in ("ops", "noisy"))
        cls.floating = api.floating_ip(cls.external, cls.noisy.id)["floating_ip_address"]

    def install(self, host):
        host.run("sh", "-c", "rm -rf /run/ops; mkdir /run/ops; cp -a /etc /run/ops/etc")
        # The agent's namespaces must reach the host's mount namespace.
        share = (
            "mountpoint -q /run/netns || mount --rbind /run/netns /run/netns; mount --make-shared /run/netns"
        )
        host.run("sh", "-c", share)
        etc = host.path("/run/ops/etc")
        for name, line in (
            ("passwd", f"neutron:x:{UID}:{UID}::/var/lib/neutron:/bin/false"),
            ("group", f"neutron:x:{UID}:"),
            ("shadow", "neutron:*:19000:0:99999:7:::"),
        ):
            (etc / name).write_text(re.sub(r"(?m)^neutron:.*\n", "", (etc / name).read_text()) + line + "\n")
        (etc / "sudoers.d/l3agent").write_text((ROOT / "etc/sudoers.d/l3agent").read_text())
        (etc / "sudoers.d/l3agent").chmod(0o440)
        (etc / "neutron").mkdir(exist_ok=True)
        common = host.config_file.read_text().replace("root_helper = env", "root_helper = sudo")
        (etc / "neutron/neutron.conf").write_text(common)
        (etc / "neutron/l3_agent.ini").write_text(host.l3_config_file.read_text() + ON_CALL)
        host.run("chown", "-R", f"{UID}:{UID}", "/var/lib/neutron")
        self.addCleanup(host.run, "chown", "-R", "0:0", "/var/lib/neutron")

    def answer_the_on_call_questions(self, host, ask, far):
        self.addCleanup(host.run, "rm", "/var/lib/neutron/nat.log")
        outside, namespace = self.lab.outside, host.namespace(f"qrouter-{self.router['id']}")
        (match,) = ask("where", self.floating)["matches"]
        self.assertEqual(
            (self.router["id"], "net2", self.noisy.id),
            (match["router_id"], match["host"], match["port"]["id"]),
        )

        def cause(address):
            return (ask("check", address)["routers"][0]["cause"] or {}).get("check")

        # The server binds the ports a moment after a failover.
        wait_equal([None, None], lambda: [cause(self.floating), cause(self.vm.ipv4)], "the checks to pass")
        namespace.run("iptables", "-A", "FORWARD", "-j", "DROP")
        wait_equal("rules", lambda: cause(self.floating), "the rule to be named")
        namespace.run("iptables", "-F")

        def sent():
            (row,) = (
                row
                for row in ask("show", "web")["components"][0]["traffic"]
                if row["address"] == self.floating
            )
            return row["egress"]["bytes"]

        # The flood's connections must outlast the commands that look at them.
        namespace.sysctl({"net/netfilter/nf_conntrack_udp_timeout": 600})
        before = sent()
        with probes.listener(outside, far, 0, socket.SOCK_DGRAM) as sink, contextlib.ExitStack() as senders:
            sink.settimeout(30)
            flooders = [
                senders.enter_context(self.noisy.socket(socket.AF_INET, socket.SOCK_DGRAM))
                for _ in range(100)
            ]
            for number, sender in enumerate(flooders):
                sender.sendto(bytes(1000 - 28), (far, sink.getsockname()[1]))
                if number < MOST_CONNECTIONS:
                    sink.recv(1)
            self.assertEqual(
                {gateway_address(self.router)},
                {probes.tcp_source(self.vm, outside, far, timeout=30) for _ in range(20)},
            )
            self.assertEqual(1000 * MOST_CONNECTIONS, sent() - before)
            wait_equal("limit", lambda: cause(self.floating), "the limit to be named")
            self.assertEqual(self.noisy.ipv4, ask("top")["addresses"][0]["address"])

            with self.vm.socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
                sender.sendto(b"?", (far, sink.getsockname()[1]))
            endpoint, time = (
                "{}:{}".format(*sink.recvfrom(1)[1]),
                datetime.datetime.now(datetime.UTC).isoformat(),
            )
        namespace.run("conntrack", "--flush")
        # This VM's port was looked up a moment ago, so the next look-up comes within half a minute.
        (ended,) = wait_for(
            lambda: [c for c in ask("who", endpoint, "--at", time)["connections"] if c["end"] and c["port"]],
            "its end and its port",
        )
        self.assertEqual((self.vm.id, self.router["project_id"]), (ended["port"]["id"], ended["project_id"]))

    def test_an_unprivileged_agent_and_its_commands(self):
        host, peer, far = self.lab.host("net2"), self.lab.host("net1"), "203.0.113.1"
        wait_for(lambda: probes.ping(self.vm, far), "the router")
        host.stop_agent()
        self.install(host)

        def ask(*words):
            return json.loads(host.run(*as_neutron(*L3AGENT, *words, "--json"), check=False))

        def ha_state(member):
            return json.loads(member.l3agent("status", "--json", check=False))["components"][0]["ha_state"]

        unit = (ROOT / "etc/systemd/l3agent.service").read_text()
        arguments = shlex.split(re.search(r"(?m)^ExecStart=\S+(.*)", unit)[1])
        service = host.service("l3agent")
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
            systemd.bind(str(host.path("/run/ops/notify")))
            host.path("/run/ops/notify").chmod(0o666)
            systemd.settimeout(120)
            self.addCleanup(host.stop_agent)
            service.start(as_neutron(*L3AGENT, *arguments), {"NOTIFY_SOCKET": "/run/ops/notify"})
            wait_for(lambda: service.check() and "starts on host" in service.output(), "the start")
            wait_for(lambda: b"READY=1" in systemd.recv(4096), "READY")
        self.assertIn("The first sync is done", service.output())
        self.assertEqual(str(UID), host.run("ps", "-o", "uid=", service.pid).strip())
        with host.netns.entered():
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            self.assertIn(b"l3agent_ready 1.0", opener.open(f"http://127.0.0.1:{PORT}/metrics").read())

        doctor, saved = base.together(
            lambda: ask("doctor"), lambda: ask("snapshot", "/var/lib/neutron/saved")
        )
        self.addCleanup(host.run, "rm", "-r", "/var/lib/neutron/saved")
        self.assertEqual([], [finding for finding in doctor["findings"] if finding["level"] == "error"])
        self.assertEqual(1, saved["routers"])
        self.assertEqual("same", ask("plan", "/var/lib/neutron/saved")["verdict"])

        # The unprivileged agent becomes the active member, then hands the router back.
        peer.l3agent("drain")
        wait_equal("active", lambda: ha_state(host), "the takeover")
        peer.l3agent("drain", "--undo")
        wait_for(lambda: probes.ping(self.vm, far), "the router")
        self.assertEqual("leaves", ask("trace", "web", self.vm.ipv4, far)["verdict"])
        self.answer_the_on_call_questions(host, ask, far)
        with Pinger(self.vm, far) as pinger:
            self.assertEqual("drained", ask("drain")["routers"][0]["result"])
            wait_for(lambda: probes.ping(self.vm, far), "the peer to route")
        print(f"drain lost {pinger.longest_gap:.2f} s", file=sys.stderr)
        self.assertEqual("active", ha_state(peer))
        self.assertEqual("rejoined", ask("drain", "--undo")["routers"][0]["result"])

        daemons = host.run("pgrep", "keepalived|haproxy").split()
        self.assertEqual(0, service.stop())
        self.assertLessEqual(set(host.run("pgrep", "keepalived").split()), set(daemons))
        self.assertNotIn("guest:guest", service.output())
