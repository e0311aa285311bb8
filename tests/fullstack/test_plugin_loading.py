"""Any order of `service_plugins` either works or stops the server with the remedy."""

import subprocess
import sys
import tempfile

import testtools

from tests.fullstack.base import shared_lab
from tests.hosts.test_releases_plugin import assert_api_is_stock_and_ours

# Neutron can load its plugins once per process, so each list gets a fork, made after the slow imports.
LOAD_EACH = """
import os, sys
from neutron import manager
from neutron_lib.plugins import directory
from tests.fullstack.plugin_support import server
import l3agent.server.plugin
for plugins in sys.argv[2:]:
    if not os.fork():
        try:
            server.configure_neutron(sys.argv[1], "neutron", service_plugins=plugins)
            manager.init()
            print(directory.get_plugin("L3_ROUTER_NAT").__class__.__name__, flush=True)
        except Exception as error:
            print(error, flush=True)
        os._exit(0)
    os.wait()
"""

OUTCOMES = {
    "qos,segments,l3agent-router,ndp_proxy,conntrack_helper,port_forwarding": "^ComponentRouterPlugin$",
    "l3agent-router,router": "router is a second L3 plugin. List l3agent-router first",
    "port_forwarding,l3agent-router": "has loaded the stock L3 plugin. List l3agent-router first",
    "ndp_proxy,l3agent-router": "NDPProxyPlugin needs the L3 plugin .* List l3agent-router first",
}


class LoadingTest(testtools.TestCase):
    def test_the_api_is_the_stock_plugins_and_our_extension(self):
        assert_api_is_stock_and_ours(self, sys.prefix)

    def test_orders(self):
        shared_lab().server.configure()
        with tempfile.TemporaryDirectory() as directory:
            command = [sys.executable, "-c", LOAD_EACH, directory, *OUTCOMES]
            done = subprocess.run(command, capture_output=True, text=True, timeout=300)
        lines = done.stdout.splitlines()
        self.assertEqual(len(OUTCOMES), len(lines), done.stdout + done.stderr)
        for line, pattern in zip(lines, OUTCOMES.values(), strict=True):
            self.assertRegex(line, pattern)
