"""Adopting daemons that run as the stock agent starts them, and handing them back."""

import os
import subprocess

from msgspec.structs import replace

from l3agent import files
from l3agent.dataplane.linux import netns
from l3agent.features.ha import member
from l3agent.features.ha.feature import ConntrackdSettings, Drained, VrrpSettings
from l3agent.features.radvd.feature import RadvdSettings
from l3agent.model.values import IP, Cidr
from l3agent.state.network import Address, Hop, Route
from tests.functional import handmade
from tests.functional.handmade import ADVERTS, HA, QR, VRRP, eventually, ip

MONITOR = "neutron-keepalived-state-change"
OURS = replace(
    VRRP,
    addresses=(VRRP.addresses[0], Address(QR, Cidr("fe80::1/64")), Address(QR, Cidr("10.0.7.1/24"))),
    routes=(
        Route(Cidr("0.0.0.0/0"), (Hop(QR, IP("10.0.0.5")),)),
        Route(Cidr("::/0"), (Hop(QR, IP("2001:db8::5")),)),
        Route(Cidr("192.0.2.0/24"), (Hop(QR, IP("10.0.0.6")),)),
        Route(Cidr("198.51.100.0/24"), (Hop(QR),)),
    ),
    gateways=(Address(QR, Cidr("10.0.0.5")),),
)


def stock_config(directory, extra_address="", checked=True):
    tracking = "track_script {\n ha_health_check_7\n}" if checked else ""
    return f"""global_defs {{
    notification_email_from neutron@openstack.local
    router_id neutron
}}
vrrp_script ha_health_check_7 {{
    script "{directory}/ha_check_script_7.sh"
    interval 1
    fall 2
    rise 2
}}
vrrp_instance VR_7 {{
    state BACKUP
    interface {HA}
    virtual_router_id 7
    priority 50
    garp_master_delay 60
    nopreempt
    advert_int 1
    authentication {{
        auth_type PASS
        auth_pass longer-than-eight
    }}
    track_interface {{
        {HA}
    }}
    virtual_ipaddress {{
        169.254.0.7/24 dev {HA}
    }}
    virtual_ipaddress_excluded {{
        10.0.9.1/24 dev {QR} no_track
        fe80::1/64 dev {QR} scope link no_track
        {extra_address}
    }}
    virtual_routes {{
        0.0.0.0/0 via 10.0.0.5 dev {QR} no_track protocol static
        ::/0 via 2001:db8::5 dev {QR} no_track protocol static
        192.0.2.0/24 via 10.0.0.6 no_track protocol static
        198.51.100.0/24 dev {QR} scope link no_track protocol static
    }}
    {tracking}
}}"""


class TakeoverTest(handmade.SupervisorTestCase):
    def setUp(self):
        super().setUp()
        self.restart(
            ha_vrrp_fast_advert_int=None,
            ha_vrrp_advert_int=1,
            ha_vrrp_auth_password="longer-than-eight",
            ha_vrrp_health_check_interval=1,
            ha_conntrackd_enabled=True,
        )
        os.makedirs(self.settings.external_pids)

    def directory(self, router):
        return f"{self.settings.of(VrrpSettings).confs_path}/{router.id}"

    def start_stock_daemons(self, router, checked):
        ha, pids = self.directory(router), self.settings.external_pids
        files.write(f"{ha}/keepalived.conf", stock_config(ha, checked=checked))
        files.write(f"{ha}/ha_check_script_7.sh", "#!/bin/sh\nexit 0\n", 0o520)
        cached = member.config(VRRP, self.settings.of(ConntrackdSettings), ha).replace(
            "DisableExternalCache on", ""
        )
        files.write(f"{ha}/conntrackd.conf", cached)
        adverts = f"{self.settings.of(RadvdSettings).confs_path}/{router.id}.radvd.conf"
        files.write(adverts, f"interface {QR} {{ AdvSendAdvert on; }};\n", 0o444)
        with netns.entered(router.name):
            for command in (
                f"conntrackd -d -C {ha}/conntrackd.conf",
                f"keepalived -P -f {ha}/keepalived.conf -p {ha}.pid.keepalived -r {ha}.pid.keepalived-vrrp",
                f"radvd -C {adverts} -p {pids}/{router.id}.pid.radvd -m syslog",
            ):
                subprocess.run(command.split(), check=True, stderr=subprocess.DEVNULL)
        [pid] = eventually(lambda: handmade.processes(f"conntrackd -d -C {ha}"), "conntrackd")
        files.write(f"{ha}/conntrackd.pid", str(pid))
        return self.start_monitor(router)

    def start_monitor(self, router):
        files.write(f"{self.path}/{MONITOR}", "read -r line\n")
        command = ["sh", f"{self.path}/{MONITOR}", "--router_id", router.id]
        monitor = self.enterContext(subprocess.Popen(command, stdin=subprocess.PIPE))
        eventually(lambda: monitor.pid in handmade.processes(MONITOR), "the monitor")
        files.write(
            f"{self.settings.external_pids}/{router.id}.monitor.pid.{MONITOR}-monitor", str(monitor.pid)
        )
        return monitor

    def record_changes(self, router):
        with open(f"{self.path}/{router.id}.changes", "w") as log:
            command = ["ip", "-n", router.name, "-o", "monitor", "address", "route"]
            recorder = self.enterContext(subprocess.Popen(command, stdout=log))
        self.addCleanup(recorder.kill)

        def is_recording():
            ip(router.name, "address replace 127.0.0.1/8 dev lo")
            return files.read(log.name)

        eventually(is_recording, "ip monitor")
        return lambda: [line for line in files.read(log.name).splitlines() if "Deleted" in line]

    def wait_for_two_checks(self, router):
        """By then a keepalived that took the reload badly has given up its role."""
        runs = f"{self.path}/{router.id}.runs"
        files.remove(runs)
        script = f"{self.directory(router)}/ha_check_script_7.sh"
        files.write(script, files.read(script) + f"\necho >>{runs}\n", 0o520)
        return lambda: len(files.read(runs) or "") >= 2

    def test_takeover_and_hand_back_take_no_address_or_route_away(self):
        # The stock agent tracks the check only for a router that has a gateway.
        routers = {self.router(): checked for checked in (True, False)}
        monitors = [self.start_stock_daemons(router, checked) for router, checked in routers.items()]
        for router in routers:
            eventually(lambda r=router: "198.51.100.0" in ip(r.name, "route show"), "promotion")
        losses = [self.record_changes(router) for router in routers]
        daemons = {name: self.running(name) for name in ("keepalived", "conntrackd", "radvd")}

        self.apply(*(router.wanted(vrrp=OURS, adverts=ADVERTS) for router in routers))
        for router, monitor in zip(routers, monitors, strict=True):
            eventually(lambda r=router: r.has("10.0.7.1"), "our config")
            monitor.wait(20)
            self.assertEqual([], self.plan(router.wanted(vrrp=OURS, adverts=ADVERTS)))
        for checked_twice in [self.wait_for_two_checks(router) for router in routers]:
            eventually(checked_twice, "health checks")
        self.assertEqual(daemons, {name: self.running(name) for name in daemons})

        self.restart()
        for router in routers:
            files.write(f"{self.directory(router)}/state", "backup")
        self.assertEqual([], self.daemons.release())
        for router, checked in routers.items():
            ha = self.directory(router)
            self.assertEqual("primary", files.read(f"{ha}/state"))
            self.start_monitor(router)
            self.assertFalse(self.daemons.released(router.name))
            more = f"10.0.7.1/24 dev {QR} no_track\n10.0.6.1/24 dev {QR} no_track"
            files.write(f"{ha}/keepalived.conf", stock_config(ha, more, checked))
            subprocess.run(["kill", "-HUP", files.read(f"{ha}.pid.keepalived").strip()], check=True)
            eventually(lambda r=router: r.has("10.0.6.1"), "the stock config")
            self.assertTrue(self.daemons.released(router.name))
            self.daemons.finish_release(router.name)
        self.assertEqual([[], []], [lost() for lost in losses])
        self.assertEqual([], [path for path in self.files() if "l3agent-" in path or ".loaded" in path])

    def test_hand_back_leaves_a_conntrackd_that_the_stock_monitor_can_drive(self):
        router = self.router()
        self.apply(router.wanted(vrrp=VRRP))
        self.daemons.ha.set_drained(router.name, True)
        self.assertEqual(2, len(self.daemons.release()))
        self.assertEqual([], self.daemons.ha.answer(Drained()))
        ha = self.directory(router)
        self.assertEqual({int(files.read(f"{ha}/conntrackd.pid"))}, self.running("conntrackd"))
        statistics = subprocess.check_output(["conntrackd", "-C", f"{ha}/conntrackd.conf", "-s"], text=True)
        self.assertIn("cache external", statistics)
