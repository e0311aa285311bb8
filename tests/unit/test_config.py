"""Config files as people save them give the same settings, or an error that names the cause."""

from pathlib import Path

import fixtures
import testtools
from oslo_config import cfg

from l3agent.config import derive, loading
from l3agent.errors import ConfigError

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
        return derive.host(conf), derive.dataplane(conf, 0, 0)

    def test_a_clean_file(self):
        host, settings = self.load(CLEAN)
        self.assertEqual(
            ("net1", "dvr_snat", {"fip_qos", "port_forwarding"}), (host.name, host.mode, host.extensions)
        )
        self.assertEqual(("openvswitch", "br-tenant"), (settings.interface_driver, settings.ovs.bridge))
        self.assertEqual(
            ("169.254.169.254", "fe80::a9fe:a9fe"), (host.metadata.ipv4_address, host.metadata.ipv6_address)
        )

    def test_variants(self):
        clean = self.load(CLEAN)
        for variant in (
            CLEAN.replace("\n", "\r\n"),
            CLEAN.replace("\n", "\r"),
            CLEAN.encode("utf-8-sig"),
            CLEAN.encode("utf-16"),
            CLEAN.replace("[DEFAULT]", "[default]").replace("AGENT", "agent").replace("[OVS]", "[Ovs]"),
            CLEAN.replace("\n", "  \n\t"),
            CLEAN.replace("[", "[ ").replace("]", " ]"),
            CLEAN.replace(" = ", "=").replace("qos,", "qos , ").rstrip(),
            CLEAN.replace("forwarding", "forwarding,"),
        ):
            self.assertEqual(clean, self.load(variant), variant)

    def test_errors(self):
        for content, cause in (
            ("[DEFAULT]\nagent_mode = dvr-snat", "[DEFAULT] agent_mode: Valid values are"),
            ("[DEFAULT]\nmetadata_port = many", "[DEFAULT] metadata_port"),
            ("[DEFAULT]\nipv6_gateway = 2001:db8::1", "not a link-local"),
            ("[DEFAULT]\nexternal_ingress_mark = 0x10000", "[DEFAULT] external_ingress_mark"),
            ("[DEFAULT]\ninterface_driver = midonet", "use openvswitch or linuxbridge"),
            ("[DEFAULT]\nra_confs = $nowhere/ra", "[DEFAULT] ra_confs"),
            ("[l3agent]\nbackend = gevent", "[l3agent] backend"),
            ("[DEFAULT]\nAgent_Mode = dvr", "write agent_mode, or remove it"),
            ("[OVS]\nINTEGRATION_BRIDGE = br-x", "write integration_bridge"),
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

    def test_metadata_is_limited_for_exactly_one_family(self):
        for versions, expected in (("4", 4), ("6", 6), ("4,6", None), ("5", None), ("", None)):
            text = f"[metadata_rate_limiting]\nrate_limit_enabled = true\nip_versions = {versions}"
            limit = self.load(text)[1].metadata.rate_limit
            self.assertEqual(expected, limit and limit.ip_version)

    def test_the_dataplane_reads_the_same_files_in_the_same_order(self):
        flags = ["--config-dir=/a", "--debug", "--config-file", "/b", "--log-file", "/c"]
        self.assertEqual(["--config-dir", "/a", "--config-file", "/b"], loading.config_flags(flags))
