"""The agent's queues on the broker."""

from typing import Any

import oslo_messaging

from l3agent.model.objects import VERSIONS
from l3agent.model.router_info import HostSettings
from l3agent.rpc.client import RpcClient
from l3agent.rpc.notifications import ClassicEndpoint, ComponentEndpoint, Endpoint, Inbox, PushEndpoint

# neutron-lib has these too, in a module that imports all of its API definitions: a third of our start.
_AGENT_TOPIC, _NETWORK_TOPIC = "l3_agent", "q-agent-notifier-network-update"

_PUSHED_BY_EXTENSION = {
    "port_forwarding": "PortForwarding",
    "fip_qos": "QosPolicy",
    "gateway_ip_qos": "QosPolicy",
    "conntrack_helper": "ConntrackHelper",
    "ndp_proxy": "NDPProxy",
}


def pushed_versions(host: HostSettings) -> dict[str, str]:
    return {name: VERSIONS[name] for name in sorted(_PUSHED_BY_EXTENSION[ext] for ext in host.extensions)}


class Listener:
    def __init__(self, broker: RpcClient, host: HostSettings, inbox: Inbox) -> None:
        self._broker, self._host = broker, host
        self._endpoints: dict[str, list[Endpoint]] = {
            _AGENT_TOPIC: [ClassicEndpoint(inbox), ComponentEndpoint(inbox)],
            _NETWORK_TOPIC: [ClassicEndpoint(inbox)],
        }
        for name, version in pushed_versions(host).items():
            self._endpoints[f"neutron-vo-{name}-{version}"] = [PushEndpoint(inbox)]
        self._servers: dict[str, Any] = {}

    def start(self) -> None:
        """Waits for the broker. If it fails, it can be called again."""
        for topic, endpoints in self._endpoints.items():
            if topic in self._servers:
                continue
            for endpoint in endpoints:
                target = oslo_messaging.Target(namespace=endpoint.namespace, version=endpoint.version)
                setattr(endpoint, "target", target)  # noqa: B010 (oslo.messaging looks for it)
            server = oslo_messaging.get_rpc_server(
                self._broker.transport, oslo_messaging.Target(topic=topic, server=self._host.name), endpoints
            )
            # One thread keeps ARP updates in their order.
            server.start(override_pool_size=1)
            self._servers[topic] = server

    def stop(self) -> None:
        for server in self._servers.values():
            server.stop()
