"""Why a switch loses a port's frames, against a real Open vSwitch with flows like the L2 agent's."""

import re
import signal
import urllib.request
import uuid

from l3agent.model.values import IP, Mac
from l3agent.state.diagnostics import SwitchQuery, TunnelSample
from lab.namespaces import Netns
from lab.waiting import wait_equal
from tests.functional.support.cloud import CloudTestCase
from tests.functional.support.ha import tap
from tests.functional.support.operations import operate
from tests.functional.support.switch import Switch

HERE, PEER, WITNESS = map(IP, ("198.51.100.1", "198.51.100.2", "198.51.100.3"))
FAR_MAC, DVR_MAC = Mac("fa:16:3e:00:00:99"), Mac("fa:16:3f:00:00:01")
LEARN = "learn(table=20,priority=1,NXM_OF_ETH_DST[]=NXM_OF_ETH_SRC[],output:NXM_OF_IN_PORT[])"


class SwitchTestCase(CloudTestCase):
    """A router's port on a VXLAN network, tunnels to two peers, and a physical bridge."""

    def setUp(self):
        super().setUp()
        self.host = self.cloud.host()
        self.switch = self.useFixture(Switch(self.host, ovs_use_veth=True))
        self.network = self.cloud.network("10.1.1.0/24", mtu=1450)
        self.port = self.cloud.router(None, self.network, hosts=[self.host]).interfaces[0]
        self.name = tap(self.port)
        self.host.apply()
        self.peers = Netns.create(f"peers-{uuid.uuid4()}")
        self.addCleanup(self.peers.delete)
        for device in ("und", "ext"):
            self.host.netns.ip(
                f"link add {device} type veth peer name {device} netns {self.peers.path}",
                f"link set {device} up",
            )
            self.peers.ip(f"link set {device} up")
        self.host.netns.ip(f"address add {HERE}/24 dev und")
        self.peers.ip(*(f"address add {address}/24 dev und" for address in (PEER, WITNESS)))
        self.vsctl(
            *(
                f"add-br {b} -- set Bridge {b} datapath_type=netdev fail_mode=secure"
                for b in ("br-tun", "br-ex")
            ),
            self.patches("br-tun", "patch-tun", "patch-int"),
            self.patches("br-ex", "int-br-ex", "phy-br-ex"),
            "add-port br-ex ext",
            self.tunnel("peer", PEER),
            self.tunnel("witness", WITNESS),
            self.wiring("vxlan"),
        )
        self.write_flows()

    def vsctl(self, *commands):
        self.switch.vsctl(" -- ".join(commands))

    def patches(self, bridge, inner, outer):
        end = "add-port {0} {1} -- set Interface {1} type=patch options:peer={2}"
        return f"{end.format('br-int', inner, outer)} -- {end.format(bridge, outer, inner)}"

    def tunnel(self, name, remote):
        options = f"options:local_ip={HERE} options:remote_ip={remote} options:key=flow"
        return f"add-port br-tun {name} -- set Interface {name} type=vxlan {options}"

    def wiring(self, kind):
        notes = f"tag=5 network_type={kind} segmentation_id=77 physical_network=public".split()
        noted = " ".join(f"other_config:{note}" for note in notes)
        return f"set Port {self.name} tag=5 {noted} -- clear Port {self.name} vlan_mode trunks"

    def ofctl(self, command, bridge, *arguments, **keywords):
        target = f"unix:{self.switch.directory}/{bridge}.mgmt"
        return self.host.run("ovs-ofctl", command, target, *arguments, **keywords)

    def flows(self, bridge, *flows):
        self.ofctl("del-flows", bridge)
        self.ofctl("add-flows", bridge, "-", stdin="\n".join(flows))

    def write_flows(self):
        self.flows("br-int", "priority=0,actions=NORMAL")
        self.flows("br-ex", "priority=2,in_port=phy-br-ex,actions=drop", "priority=0,actions=NORMAL")
        self.flows(
            "br-tun",
            "priority=1,in_port=patch-int,actions=resubmit(,1)",
            *(f"priority=1,in_port={name},actions=resubmit(,4)" for name in ("peer", "witness")),
            "priority=0,actions=drop",
            f"table=1,priority=1,dl_src={self.port.mac},actions=mod_dl_src:{DVR_MAC},resubmit(,20)",
            "table=1,priority=0,actions=resubmit(,20)",
            f"table=4,priority=1,tun_id=77,actions=mod_vlan_vid:5,{LEARN},output:patch-int",
            f"table=20,priority=2,dl_vlan=5,dl_dst={FAR_MAC},actions=strip_vlan,set_tunnel:77,output:peer",
            "table=20,priority=0,actions=drop",
        )

    def drop_at_peers(self, match):
        self.peers.run("nft", "flush ruleset")
        chain = "type filter hook input priority 0"
        self.peers.run("nft", f"table ip test {{ chain input {{ {chain}; {match} drop; }}; }}")


class SwitchViewTest(SwitchTestCase):
    def ask(self, **changes):
        fields = {"to_mac": FAR_MAC, "from_mac": FAR_MAC, "endpoint": PEER, "mtu": 1450}
        question = SwitchQuery(**{"port_id": self.port.id, "mac": Mac(self.port.mac), **fields, **changes})
        return self.host.call(self.host.engine.ask_switch, question)

    def expect(self, *expected, **changes):
        """Each is `check: words`, in their order. The switch's records follow the kernel with a delay."""
        views = []

        def found():
            views.append(self.ask(**changes))
            lines = [f"{each.check}: {each.text} ({each.level})" for each in views[-1].findings]
            for number, (line, wanted) in enumerate(zip(lines, expected, strict=False)):
                check, words = wanted.split(": ", 1)
                lines[number] = wanted if line.startswith(check) and words in line else line
            return lines

        wait_equal(list(expected), found, "the findings", 15)
        return views[-1]

    def test_the_port_and_its_vlan(self):
        bare = dict.fromkeys(("to_mac", "from_mac", "endpoint", "mtu"))
        view = self.expect(**bare)
        self.assertEqual((self.name, None, None), (view.device, view.leaves_as, view.reaches_others))
        self.vsctl(f"add-port br-int stale -- set Interface stale external_ids:iface-id={self.port.id}")
        self.expect()
        self.expect("port: is not plugged into br-int", port_id=str(uuid.uuid4()))
        self.vsctl(f"set Port {self.name} tag=6")
        self.expect("vlan: is on VLAN 6, and the L2 agent chose 5")
        self.vsctl(f"set Port {self.name} tag=4095")
        self.expect("vlan: is on VLAN 4095")
        self.vsctl(f"clear Port {self.name} tag other_config")
        self.expect("vlan: has never wired it")
        self.host.netns.ip(f"link set {self.name} down")
        self.expect(f"port: the link of {self.name} is down")
        self.vsctl(f"del-port {self.name}")
        self.expect("port: stale is on br-int, but has no device")

    def test_flows_with_each_kind_of_tunnel_and_of_datapath_action(self):
        (control,) = self.switch.directory.glob("ovs-vswitchd.*.ctl")
        # Without its own tunnels, the userspace datapath has the kernel's actions.
        for native, kind in (("true", "gre"), ("false", "geneve"), ("false", "vxlan"), ("true", "vxlan")):
            self.host.run(
                "ovs-appctl", "-t", control, "dpif/set-dp-features", "br-tun", "tnl_push_pop", native
            )
            self.vsctl(self.wiring(kind), *(f"set Interface {n} type={kind}" for n in ("peer", "witness")))
            self.write_flows()
            self.assertEqual(DVR_MAC, self.expect().leaves_as)
            self.expect(f"flows: for {FAR_MAC} into the tunnel to {WITNESS}", endpoint=WITNESS)
        self.assertNotIn("priority=1,", self.ofctl("dump-flows", "br-tun", "table=20"))
        self.expect(endpoint=None)
        self.ofctl("add-flow", "br-int", f"priority=9,ip,dl_dst={self.port.mac},actions=drop")
        self.expect(f"flows: br-int drops frames from {FAR_MAC} that come for {self.name}")
        self.flows("br-int", "priority=0,actions=NORMAL")
        self.ofctl("del-flows", "br-tun", "table=4")
        self.expect("flows: table 4 has no flow")
        self.ofctl("del-flows", "br-tun")
        self.expect(
            f"flows: br-tun drops frames from {self.name} for {FAR_MAC}: table 0 has no flow",
            f"flows: br-tun drops frames from {FAR_MAC}",
        )

    def test_a_security_group_is_not_the_switchs_fault(self):
        self.flows(
            "br-int",
            f"priority=9,in_port={self.name},actions=resubmit(,71)",
            f"priority=8,dl_dst={self.port.mac},actions=strip_vlan,resubmit(,81)",
            "table=71,priority=9,udp,tp_src=68,tp_dst=67,actions=resubmit(,94)",
            f"table=81,priority=9,arp,actions=output:{self.name}",
            "table=81,priority=8,ip,actions=ct(table=82,zone=5)",
            *(f"table={table},priority=0,actions=drop" for table in (71, 81, 82)),
            "table=94,actions=NORMAL",
        )
        self.expect()
        self.ofctl("add-flow", "br-tun", "priority=9,ip,in_port=patch-int,actions=drop")
        self.expect("flows: br-tun drops")
        self.ofctl("del-flows", "br-int", "table=71,udp")
        self.expect("flows: security groups stop every frame that can be traced (unproven)")

    def test_the_underlay(self):
        self.expect("tunnel: no vxlan tunnel to 198.51.100.9", endpoint=IP("198.51.100.9"))
        self.expect(endpoint=HERE)
        own = self.expect("mtu: those of 1501 are too big for this host's own device", mtu=1451)
        self.assertIs(False, own.reaches_others)
        for match, finding, reaches_others in (
            (f"ip daddr {PEER} ip length 1500", "mtu: those of 1500 get no answer", True),
            ("ip length 1500", "mtu: those of 1500 get no answer", False),
            (f"ip daddr {PEER}", f"tunnel: {PEER} does not answer pings from {HERE}", True),
            ("ip protocol icmp", "tunnel: or a packet filter drops pings", False),
        ):
            self.drop_at_peers(match)
            self.assertIs(reaches_others, self.expect(finding).reaches_others)
        self.vsctl("del-port witness")
        self.assertIsNone(self.expect("tunnel: does not answer").reaches_others)

    def test_a_physical_network(self):
        self.vsctl(
            "add-br br-b -- set Bridge br-b datapath_type=netdev", self.patches("br-b", "int-b", "phy-b")
        )
        self.flows("br-b", "actions=drop")
        for kind, outward, inward in (("vlan", "mod_vlan_vid:77", 77), ("flat", "strip_vlan", 0xFFFF)):
            self.vsctl(self.wiring(kind))
            self.write_flows()
            self.flows("br-tun", "actions=drop")
            self.expect("flows: br-", from_mac=None)
            self.ofctl(
                "add-flow", "br-ex", f"priority=4,in_port=phy-br-ex,dl_vlan=5,actions={outward},NORMAL"
            )
            self.expect("flows: that come for", to_mac=None)
            self.ofctl(
                "add-flow", "br-int", f"in_port=int-br-ex,dl_vlan={inward},actions=mod_vlan_vid:5,NORMAL"
            )
            self.assertEqual(self.port.mac, self.expect().leaves_as)
        self.peers.ip("link set ext down")
        self.expect("uplink: the uplink of br-ex, ext, is down")
        self.vsctl("del-port ext")
        self.expect("uplink: br-ex has no uplink port")
        # As on a host that routes the network.
        self.host.netns.ip("link set br-ex up")
        self.expect()
        self.vsctl("del-port phy-br-ex")
        self.expect("uplink: no patch joins br-int to the bridge of the physical network public")

    def test_a_switch_that_cannot_be_asked(self):
        for daemon, name in ((self.switch.daemon, "ovs-vswitchd"), (self.switch.database, "ovsdb-server")):
            daemon.send_signal(signal.SIGSTOP)
            view = self.expect(f"port: Open vSwitch does not answer ({name}: timed out)")
            self.assertEqual(self.name, view.device)
            daemon.send_signal(signal.SIGCONT)
        next(self.switch.directory.glob("ovs-vswitchd.*.ctl")).unlink()
        self.drop_at_peers(f"ip daddr {PEER}")
        self.expect(
            "tunnel: does not answer", f"flows: no control socket in {self.switch.directory} (unproven)"
        )


class TunnelMetricsTest(SwitchTestCase):
    def sample(self):
        return self.host.call(self.host.engine.sample_tunnels, {self.port.device("qr"): 1450})

    def wait_for_metrics(self, flows_ok=1, **troubles):
        def served():
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with self.host.call(opener.open, "http://127.0.0.1:9102/metrics", timeout=30) as reply:
                return set(re.findall(r"^l3agent_tunnel_(.*)\.0$", reply.read().decode(), re.MULTILINE))

        series = {f'peer_trouble{{check="{check}",peer="{peer}"}} 1' for check, peer in troubles.items()}
        wait_equal({"peers 2", f"flows_ok {flows_ok}", *series}, served, "the metrics", 30)

    def test_a_running_agent_notices_each_fault_and_its_end(self):
        self.host.configure({"l3agent": {"metrics_port": 9102, "drift_check_interval": 1}})
        operate(self, self.host)
        self.wait_for_metrics()
        self.drop_at_peers(f"ip daddr {PEER} drop; ip length 1500")
        self.ofctl("del-flows", "br-tun")
        self.wait_for_metrics(0, silent=PEER, mtu=WITNESS)
        self.drop_at_peers("ip length > 1500")
        self.write_flows()
        self.wait_for_metrics()

    def test_one_bad_sample_and_an_underlay_without_pings_are_no_fault(self):
        self.drop_at_peers("ip protocol icmp")
        self.assertEqual([(), ()], [self.sample().faults for _ in range(2)])
        self.drop_at_peers(f"ip daddr {PEER}")
        self.ofctl("del-flows", "br-tun", "table=20")
        self.assertEqual(TunnelSample(2, (), None), self.sample())
        self.assertEqual(TunnelSample(2, ((PEER, "silent"),), False), self.sample())

    def test_many_peers_take_turns_and_few_have_a_series(self):
        more = [f"198.51.100.{number}" for number in range(100, 168)]
        self.peers.ip(*(f"address add {address}/24 dev und" for address in more))
        self.vsctl(*(self.tunnel(f"t{number}", address) for number, address in enumerate(more)))
        self.drop_at_peers(f"ip daddr {WITNESS}")
        # Its turn comes in the third sample.
        self.assertEqual([(), (), (), ((WITNESS, "silent"),)], [self.sample().faults for _ in range(4)])
        self.drop_at_peers("ip protocol icmp")
        self.assertEqual([1, 32, 32], [len(self.sample().faults) for _ in range(3)])
