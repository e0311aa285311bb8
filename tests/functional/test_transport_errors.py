"""What the transport says when it cannot be used."""

import fixtures
import testtools
from oslo_config import cfg

from l3agent import loading
from l3agent.errors import L3AgentError
from l3agent.rpc.client import RpcClient
from l3agent.rpc.transport import Method

# Nothing listens there.
URL = "rabbit://me:hush-hush@127.0.0.1:9/"


class TransportErrorTest(testtools.TestCase):
    def error(self, url, options=""):
        self.useFixture(fixtures.FakeLogger())
        self.useFixture(fixtures.Timeout(60, gentle=True))
        file = self.useFixture(fixtures.TempDir()).join("conf")
        with open(file, "w") as text:
            text.write(f"[DEFAULT]\ntransport_url = {url}\n{options}\n")
        conf = loading.load(["--config-file", file], cfg.ConfigOpts())
        said = str(self.assertRaises(L3AgentError, lambda: RpcClient(conf).call(Method("sync_routers"), {})))
        self.assertNotRegex(said, "hush|\n|server raised|is away")
        return said

    def test_a_bad_url_is_blamed_without_its_password(self):
        for url in (
            "rabit://me:hush@broker/",
            "hush:hush@broker",
            "rabbit://me:hush/hush@broker/",
            "rabbit://me:hush,hush@broker/",
            "rabbit://me:hush$hush@broker/",
        ):
            self.assertIn("transport_url", self.error(url))

    def test_any_other_cause_is_named(self):
        rabbit = "[oslo_messaging_rabbit]\n"
        for url, options, cause in (
            ("kafka://me:hush@127.0.0.1:9/", "", "confluent_kafka"),
            (URL, "rpc_response_timeout = soon", "rpc_response_timeout"),
            (URL, f"{rabbit}heartbeat_rate = hush-hush", "heartbeat_rate"),
            (URL, f"{rabbit}use_queue_manager = true", "lock_path"),
            (URL, f"{rabbit}rabbit_stream_fanout = true", "rabbit_qos_prefetch_count"),
            (URL, f"{rabbit}ssl = true\nssl_version = 0.9", "SSL version"),
        ):
            said = self.error(url, options)
            self.assertIn(cause, said)
            self.assertNotRegex(said, "transport_url|LocationInfo")
