"""Config files as people save them give the same settings, or an error that names the cause."""

import collections
from pathlib import Path

import fixtures
import hypothesis
import testtools
from hypothesis import strategies
from oslo_config import cfg, iniparser

from l3agent import loading
from l3agent.config import flags, ini
from l3agent.config.settings import DataplaneSettings, OvsSettings, host_settings
from l3agent.errors import ConfigError
from l3agent.features.metadata.feature import MetadataSettings

CLEAN = """\
[DEFAULT]
host = net1
# A comment, and options that only the stock agent has.
agent_mode = dvr_snat
periodic_interval = 5
interface_driver = neutron.agent.linux.interface.OVSInterfaceDriver
[AGENT]
extensions = fip_qos,port_forwarding
[OVS]
integration_bridge = br-tenant
"""


class ConfigTest(testtools.TestCase):
    def load(self, content):
        path = Path(self.useFixture(fixtures.TempDir()).path, "l3_agent.ini")
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        conf = loading.load(["--config-file", str(path)], cfg.ConfigOpts())
        loading.validate(conf)
        self.doubts = " ".join(loading.doubts(conf, ["--config-file", str(path)]))
        return host_settings(conf), DataplaneSettings(conf)

    def test_a_clean_file(self):
        host, settings = self.load(CLEAN)
        self.assertEqual(
            ("net1", "dvr_snat", {"fip_qos", "port_forwarding"}), (host.name, host.mode, set(host.extensions))
        )
        self.assertEqual(
            ("openvswitch", "br-tenant"), (settings.interface_driver, settings.of(OvsSettings).bridge)
        )
        self.assertEqual(
            ("169.254.169.254", "fe80::a9fe:a9fe"), (host.metadata.ipv4_address, host.metadata.ipv6_address)
        )

    def test_variants(self):
        def meaning(content):
            host, settings = self.load(content)
            return host, settings.interface_driver, settings.of(OvsSettings).bridge, self.doubts

        clean = meaning(CLEAN)
        for variant in (
            CLEAN.replace("\n", "\r\n"),
            CLEAN.replace("\n", "\r"),
            CLEAN.encode("utf-8-sig"),
            CLEAN.replace("AGENT", "agent").replace("[OVS]", "[Ovs]"),
            CLEAN.replace("qos,", "qos,\n    "),
            CLEAN.replace("fip_qos,port_forwarding", '"fip_qos,port_forwarding"').replace("host =", "host:"),
            CLEAN.replace(" = ", "=").replace("qos,", "qos , ").rstrip(),
            CLEAN.replace("forwarding", "forwarding,"),
        ):
            self.assertEqual(clean, meaning(variant), variant)

    def test_errors(self):
        for content, cause in (
            ("[DEFAULT]\nagent_mode = dvr-snat", "[DEFAULT] agent_mode: Valid values are"),
            ("[DEFAULT]\nmetadata_port = many", "[DEFAULT] metadata_port"),
            ("[DEFAULT]\nipv6_gateway = 2001:db8::1", "not a link-local"),
            ("[DEFAULT]\nexternal_ingress_mark = 0x10000", "[DEFAULT] external_ingress_mark"),
            ("[DEFAULT]\ninterface_driver = midonet", "use openvswitch or linuxbridge"),
            ("[DEFAULT]\nra_confs = $nowhere/ra", "[DEFAULT] ra_confs"),
            ("[l3agent]\nbackend = gevent", "[l3agent] backend"),
            (CLEAN.encode("utf-16"), "save it as UTF-8"),
            (CLEAN.replace("\nagent_mode", "\n  agent_mode"), "line 4: Unexpected continuation line"),
            (CLEAN.replace("]\n", "]  # Note\n"), "line 1: Invalid section"),
            ("host = net1", "Section must be started"),
            ("[DEFAULT]\nhunter2", "line 2"),
            (b"[DEFAULT]\nhost = \xe9", "save it as UTF-8"),
        ):
            message = str(self.assertRaises(ConfigError, self.load, content))
            self.assertIn(cause, message)
            self.assertNotIn("hunter2", message)
        error = self.assertRaises(
            ConfigError, loading.load, ["--config-file", "/nowhere.ini"], cfg.ConfigOpts()
        )
        self.assertIn("/nowhere.ini", str(error))

    def test_a_file_that_the_stock_agent_runs_on_is_not_refused_but_what_it_misses_is_named(self):
        for content, doubt in (
            ("[DEFAULT]\nAgent_Mode = dvr", "write agent_mode, or remove it"),
            ("[OVS]\nINTEGRATION_BRIDGE = br-x", "write integration_bridge"),
            ("[default]\nagent_mode = dvr", "[default] is ignored, with its agent_mode: write [DEFAULT]"),
            ("[ agent ]\nextensions = fip_qos", "write [agent]"),
            ("[DEFAULT]\nsecret = hunter2\n agent_mode = dvr", "as agent_mode is indented"),
            ("[DEFAULT]\nsecret = hunter2\n [ovs]", "as [ovs] is indented"),
            ("[DEFAULT]\nha_vrrp_auth_password = hunter2\n # Why", "as a comment is indented"),
        ):
            self.assertEqual("legacy", self.load(content)[0].mode)
            self.assertIn(doubt, self.doubts)
            self.assertNotIn("hunter2", self.doubts)

    def test_the_operator_must_choose_where_a_service_would_change(self):
        def objections(content):
            path = Path(self.useFixture(fixtures.TempDir()).path, "l3_agent.ini")
            path.write_text(content)
            conf = loading.load(["--config-file", str(path)], cfg.ConfigOpts())
            try:
                loading.validate(conf)
            except ConfigError as error:
                return str(error)
            return ""

        firewall = "[agent]\nextensions = fwaas_v2\n[fwaas]\n"
        vpn = (
            "[agent]\nextensions = vpnaas\n[vpnagent]\nvpn_device_driver = libreswan_ipsec.LibreSwanDriver\n"
        )
        self.assertIn("ends each tunnel once", objections(vpn))
        self.assertEqual("", objections(f"{vpn}[l3agent]\nvpn_replace_libreswan = true"))
        self.assertEqual(
            [""] * 2, [objections(f"{each}[DEFAULT]\nagent_mode = dvr") for each in (firewall, vpn)]
        )
        self.assertIn("needs the stock agent", objections(f"{firewall}driver = vendor.Driver"))
        self.assertIn("needs fwaas_v2", objections(firewall.replace("v2", "v2_log")))

    def test_trusted_sources_are_ipv4_prefixes(self):
        def trusted(text):
            path = Path(self.useFixture(fixtures.TempDir()).path, "l3_agent.ini")
            path.write_text(f"[l3agent]\ntrusted_external_sources = {text}")
            return host_settings(
                loading.load(["--config-file", str(path)], cfg.ConfigOpts())
            ).trusted_external_sources

        self.assertEqual(("10.0.0.0/8", "192.0.2.1/32"), trusted("192.0.2.1 , 10.1.0.0/16,10.0.0.0/8,"))
        for text, cause in (
            ("192.0.2.1/24", "host bits"),
            ("2001:db8::/32", "is IPv6"),
            ("10.0.0.1 10.0.0.2", "commas"),
        ):
            self.assertIn(cause, str(self.assertRaises(ConfigError, trusted, text)))

    def test_announced_networks_and_the_underlay(self):
        path, network = (
            Path(self.useFixture(fixtures.TempDir()).path, "conf"),
            "0a024aaa-b65c-4dfb-afdd-5df4164a2bba",
        )

        def read(line):
            path.write_text(f"[l3agent]\n{line}")
            conf = loading.load(["--config-file", str(path)], cfg.ConfigOpts())
            loading.validate(conf)
            return host_settings(conf).announced_networks

        for text in (f"{network}:br-ex", f'"{network.upper()} : br-ex, {network}:br-ex,"'):
            self.assertEqual(((network, "br-ex"),), read(f"announced_networks = {text}"))
        for line, cause in (
            ("announced_networks = public:br-ex", "not its name"),
            (f"announced_networks = {network}", "is not NETWORK_ID:DEVICE"),
            (f"announced_networks = {network}:br-ex;reboot", "is not NETWORK_ID:DEVICE"),
            (f"announced_networks = {network}:br-ex,{network}:br-ex2", "has two devices"),
            (f"announced_networks = {network}:br-ex\nunderlay_prefixes = 10.0.0.1/8", "host bits"),
            (f"announced_networks = {network}:br-ex\nunderlay_prefixes = ten", "underlay_prefixes: 'ten'"),
        ):
            self.assertIn(cause, str(self.assertRaises(ConfigError, read, line)))

    def test_metadata_is_limited_for_exactly_one_family(self):
        for versions, expected in (("4", "4"), ("6", "6"), ("4,6", None), ("5", None), ("", None)):
            text = f"[metadata_rate_limiting]\nrate_limit_enabled = true\nip_versions = {versions}"
            self.assertEqual(expected, self.load(text)[1].of(MetadataSettings).limited_version)

    def test_the_dataplane_reads_the_same_files_in_the_same_order(self):
        given = ["--config-dir=/a", "--debug", "--config-f", "/b/../b", "--log-file", "/c", "--state=/d"]
        self.assertEqual(
            ["--config-dir", "/a", "--config-file", "/b", "--state_path", "/d"], flags.of_config(given)
        )


def lines_of(*parts):
    return strategies.tuples(*map(strategies.sampled_from, parts)).map("".join)


INDENTS = ("", "", "", "", " ", "\t")
LINES = strategies.one_of(
    lines_of(
        INDENTS,
        ("host", "levels", "oslo.messaging", "two words", "Other"),
        ("=", " = ", ":", " :"),
        ("", "a", "a,", "b=c", "'q'", '" q "', "x # y", "[z]", "é\x0c\u2028\0", "\\", "$x "),
    ),
    lines_of(
        INDENTS, ("", "# c", "; c=d", "[DEFAULT]", "[Agent]", "[other]", "[ other ]", "[default]", "more")
    ),
)


class AsStockTest(testtools.TestCase):
    def setUp(self):
        super().setUp()
        self.path = Path(self.useFixture(fixtures.TempDir()).path, "l3_agent.ini")

    def load(self):
        return loading.load(["--config-file", str(self.path)], cfg.ConfigOpts())

    def test_what_oslo_config_can_parse_means_the_same(self):
        outcomes = collections.Counter()

        @hypothesis.settings(max_examples=600, deadline=None, database=None, derandomize=True)
        @hypothesis.given(strategies.lists(LINES, max_size=6), strategies.sampled_from(["\n", "\r\n", "\r"]))
        def check(lines, end):
            self.path.write_bytes(end.join(["[DEFAULT]", "first = 1,", *lines]).encode())
            stock, ours = {}, {}
            try:
                cfg.ConfigParser(str(self.path), stock).parse()
            except iniparser.ParseError:
                return
            with ini.as_parser():
                cfg.ConfigParser(str(self.path), ours).parse()
            self.assertEqual(stock, ours)
            outcomes["same"] += 1

        check()
        self.assertGreater(outcomes["same"], 200, outcomes)

    def test_a_continuation_line_may_hold_an_equals_sign(self):
        text = "[DEFAULT]\ndefault_log_levels = amqp=WARN,\n    oslo.messaging=DEBUG,\n    stevedore=INFO\n"
        for encoding in ("utf-8", "utf-8-sig"):
            self.path.write_text(text, encoding)
            levels = self.load().default_log_levels
            self.assertEqual(["amqp=WARN", "oslo.messaging=DEBUG", "stevedore=INFO"], levels, encoding)

    def test_others_in_the_process_keep_oslo_configs_parser(self):
        self.path.write_text("[DEFAULT]\nhost = net1\n", "utf-8-sig")
        self.assertEqual("net1", self.load().host)
        self.assertRaises(cfg.ConfigFileParseError, cfg.ConfigOpts(), ["--config-file", str(self.path)])

    def test_a_reload_is_as_tolerant_and_keeps_the_old_values_of_a_bad_file(self):
        # It restores the level that the reload changes.
        self.useFixture(fixtures.FakeLogger())
        self.path.write_text("[DEFAULT]\n", "utf-8-sig")
        conf = self.load()
        self.path.write_text("[DEFAULT]\ndebug = true\n", "utf-8-sig")
        conf.mutate_config_files()
        self.path.write_text("[DEFAULT")
        self.assertIn("line 1", str(self.assertRaises(ConfigError, conf.mutate_config_files)))
        self.assertTrue(conf.debug)
