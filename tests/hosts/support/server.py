"""The scripted Neutron server, on a real broker."""

import functools
import logging

import oslo_messaging
from oslo_config import cfg

from l3agent.model.component_protocol import RPC_NAMESPACE, RPC_VERSION
from l3agent.rpc.transport import Method


class _Endpoint:
    def __init__(self, server, namespace, version):
        self._server = server
        self.target = oslo_messaging.Target(namespace=namespace, version=version)

    def __getattr__(self, name):
        script = self._server.script
        if (self.target.namespace and not script.plugin) or not hasattr(script, f"rpc_{name}"):
            raise AttributeError(name)
        return functools.partial(self._answer, Method(name, namespace=self.target.namespace))

    def _answer(self, method, context, /, **arguments):
        return self._server.answer(method, arguments)


class ScriptedServer:
    """Serves whichever `script` it is given. `rabbit` has options of [oslo_messaging_rabbit]."""

    topics = ("q-l3-plugin", "q-reports-plugin", "q-plugin", "q-firewall-plugin", "ipsec_driver")

    def __init__(self, script, url, **rabbit):
        self.script, self.url = script, url
        # It would log each refusal of the plugin's methods. The agents log what matters.
        for name in ("oslo_messaging", "oslo.messaging", "amqp"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
        conf = cfg.ConfigOpts()
        conf([], default_config_files=[], default_config_dirs=[])
        oslo_messaging.set_transport_defaults(control_exchange="neutron")
        if rabbit:
            # The driver registers its options and reads them in one go.
            oslo_messaging.get_rpc_transport(conf, url).cleanup()
        for name, value in rabbit.items():
            conf.set_override(name, value, "oslo_messaging_rabbit")
        self._transport = oslo_messaging.get_rpc_transport(conf, url)
        self.client = oslo_messaging.get_rpc_client(self._transport, oslo_messaging.Target(topic="l3_agent"))
        endpoints = [
            _Endpoint(self, None, "1.99"),
            _Endpoint(self, RPC_NAMESPACE, RPC_VERSION),
        ]
        self._servers = [
            oslo_messaging.get_rpc_server(
                self._transport, oslo_messaging.Target(topic=topic, server="scripted"), endpoints
            )
            for topic in self.topics
        ]
        for server in self._servers:
            server.start(override_pool_size=4)

    def answer(self, method, arguments):
        return self.script.call(method, arguments)

    def cast(self, host, method, version, **arguments):
        self.client.prepare(server=host, version=version).cast({}, method, **arguments)

    def close(self):
        for server in self._servers:
            server.stop()
        for server in self._servers:
            server.wait()
        self._transport.cleanup()
