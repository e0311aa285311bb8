import testtools
from msgspec.structs import replace

from l3agent import loading
from l3agent.config.settings import DataplaneSettings
from l3agent.dataplane.daemons import state_files
from l3agent.errors import DataplaneError
from l3agent.features.ha import keepalived_config
from l3agent.features.ha.feature import VrrpSettings
from l3agent.features.metadata import haproxy
from l3agent.features.radvd import driver
from l3agent.features.radvd.feature import Prefix, RouterAdvertisement
from l3agent.model.values import IP, Cidr
from l3agent.state.network import Address, Hop, Route, Vrrp

SETTINGS = DataplaneSettings(loading.defaults())
VRRP = Vrrp("ha-1", IP("169.254.192.1"), 7, 50, Cidr("169.254.0.7/24"), may_start=True)


def keepalived(vrrp=VRRP, **fields):
    text = keepalived_config.config(vrrp, VrrpSettings(SETTINGS.conf, **fields), "/ha")
    return [line.strip() for line in text.splitlines()]


class ConfigTest(testtools.TestCase):
    def test_what_a_stock_peer_must_agree_with(self):
        lines = keepalived(auth_type="AH", auth_password="0123456789")
        shared = ["vrrp_instance VR_7 {", "state BACKUP", "virtual_router_id 7", "priority 50", "nopreempt"]
        shared += ["advert_int 2", "auth_type AH", "auth_pass 01234567", "169.254.0.7/24 dev ha-1"]
        self.assertEqual([], [line for line in shared if line not in lines])
        self.assertNotIn("version 3", lines)

    def test_a_password_cannot_add_a_line(self):
        lines = keepalived(auth_password="a\n}\nnotify /bin/evil")
        self.assertEqual(keepalived(auth_password="a"), lines)
        self.assertRaises(DataplaneError, keepalived, auth_password="a\x1bb")

    def test_on_link_routes_come_before_those_that_need_them(self):
        default = Route(Cidr("0.0.0.0/0"), (Hop("qg-1", IP("192.0.2.1")),))
        on_link = Route(Cidr("192.0.2.1/32"), (Hop("qg-1"),))
        lines = keepalived(replace(VRRP, routes=(default, on_link)))
        self.assertEqual(["192.0.2.1/32", "0.0.0.0/0"], [line.split()[0] for line in lines if "qg-1" in line])

    def test_a_link_local_gateway_is_pinged_on_its_device(self):
        script = keepalived_config.check_script(replace(VRRP, gateways=(Address("qg-1", Cidr("fe80::1")),)))
        self.assertIn(" fe80::1%qg-1 ", script)

    def test_adverts_carry_three_ipv6_resolvers_of_slaac_subnets(self):
        servers = tuple(map(IP, ["192.0.2.53", "::a", "::a", "::b", "::c", "::d"]))
        prefixes = (
            Prefix(Cidr("2001:db8:1::/64"), "dhcpv6-stateless", (IP("::e"),)),
            Prefix(Cidr("2001:db8:2::/64"), "slaac", servers),
        )
        text = driver.config((RouterAdvertisement("qr-1", 1279, prefixes),), SETTINGS)
        self.assertIn("RDNSS ::a ::b ::c {};", text)
        self.assertIn("route fe80::a9fe:a9fe/128 {};", text)
        self.assertNotIn("AdvLinkMTU", text)

    def test_paths_that_a_config_or_a_shell_would_misread_are_refused(self):
        for path in ("/a b", "/a\nb", "/a;b", '/a"b', "/$a", "/a#b", ""):
            self.assertRaises(DataplaneError, state_files.plain, path)

    def test_unknown_accounts_are_named(self):
        for field in ("user", "group"):
            metadata = DataplaneSettings(loading.defaults(**{f"metadata_proxy_{field}": "no-such"}))
            error = self.assertRaises(DataplaneError, haproxy.preamble, metadata, "0.sock")
            self.assertIn(f"no {field} 'no-such'", str(error))
