"""The watcher of HA states, against addresses and adverts that the test makes."""

import os
import socket

from l3agent.dataplane.linux import netns
from l3agent.features.ha.adverts import advert
from l3agent.features.ha.feature import VrrpSettings
from l3agent.model.values import IP
from tests.functional import handmade
from tests.functional.handmade import HA, VRRP, ip
from tests.functional.support.hosts import holding_up

PRIMARY = f"{VRRP.primary_address} dev {HA}"


class HaRolesTest(handmade.SupervisorTestCase):
    def setUp(self):
        super().setUp()
        self.one, self.dataplane = self.router(), self.daemons.dataplane
        self.watch()
        self.assertEqual([False], self.news())

    def watch(self):
        self.dataplane.loop.call(lambda: self.daemons.ha._roles.watch(self.one.name, VRRP, False)).result()

    def news(self, timeout=20):
        return list(self.daemons.events(timeout).ha_roles.values())

    def test_only_the_primary_address_is_news_even_if_it_came_back(self):
        ip(self.one.name, f"address add 169.254.0.8/24 dev {HA}\naddress delete 169.254.0.8/24 dev {HA}")
        self.watch()
        self.assertEqual([], self.news(0.2))
        ip(self.one.name, f"address add {PRIMARY}")
        self.assertEqual([True], self.news())
        # The watcher is to find both events waiting, and not to look between them.
        with holding_up(self.dataplane.loop):
            ip(self.one.name, f"address delete {PRIMARY}\naddress add {PRIMARY}")
        self.assertEqual([True], self.news())

    def test_a_transition_that_overflows_the_socket_is_not_lost(self):
        flood = "".join(f"address add 10.2.{n // 250}.{n % 250 + 1}/32 dev lo\n" for n in range(1500))
        with holding_up(self.dataplane.loop):
            ip(self.one.name, f"{flood}address add {PRIMARY}")
        handmade.eventually(lambda: self.news() == [True], "the promotion")

    def test_a_namespace_made_anew_is_watched_and_a_forgotten_one_is_let_go(self):
        self.one.delete_by_hand()
        self.one.build()
        self.watch()
        self.assertEqual([False], self.news())
        ip(self.one.name, f"address add {PRIMARY}")
        self.assertEqual([True], self.news())
        before = set(os.listdir("/proc/self/fd"))
        self.daemons.host.forget(self.one.name).result()
        handmade.eventually(
            lambda: len(before) - len(os.listdir("/proc/self/fd")) >= 4, "its sockets to close"
        )
        self.assertEqual([], self.news(0))

    def test_a_primary_reports_only_valid_adverts_of_its_own_group(self):
        rival = IP("169.254.192.2")
        ip(self.one.guest, f"address add {rival}/18 dev eth1")
        ip(self.one.name, f"address add {PRIMARY}")
        self.assertEqual([True], self.news())
        settings, primary = self.settings.of(VrrpSettings), VRRP.primary_address.ip
        valid = advert(settings, rival, primary, 50)
        secret = VrrpSettings(settings.conf, fast_advert_int=None, auth_password="other")
        signed = VrrpSettings(settings.conf, fast_advert_int=None, auth_password="other", auth_type="AH")

        def send(packet, device="eth1"):
            with netns.entered(self.one.guest), socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM) as sender:
                sender.sendto(packet, (device, 0x0800, 0, 0, bytes.fromhex("01005e000012")))

        send(valid, "eth0")
        send(advert(settings, rival, IP(f"169.254.0.{VRRP.vr_id + 1}"), 50))
        send(advert(settings, rival, primary, 0))
        send(advert(secret, rival, primary, 50))
        send(advert(signed, rival, primary, 50))
        # It has come through a router, or is cut short.
        send(valid[:8] + b"\xfe" + valid[9:])
        send(valid[:26])
        self.assertEqual([], self.news(0.9))
        send(valid)
        self.assertEqual([True], self.news())
