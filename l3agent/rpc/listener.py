"""The agent's queues on the broker."""

from typing import Any

import oslo_messaging

from l3agent.rpc.client import RpcClient
from l3agent.rpc.notifications import Endpoint


class Listener:
    def __init__(self, client: RpcClient, host: str) -> None:
        self._client, self._host = client, host
        self._servers: dict[str, Any] = {}

    def start(self, by_topic: dict[str, list[Endpoint]]) -> None:
        """Waits for the broker. If it fails, it can be called again."""
        for topic, endpoints in by_topic.items():
            if topic in self._servers:
                continue
            for endpoint in endpoints:
                target = oslo_messaging.Target(namespace=endpoint.namespace, version=endpoint.version)
                setattr(endpoint, "target", target)  # noqa: B010 (oslo.messaging looks for it)
            server = oslo_messaging.get_rpc_server(
                self._client.transport, oslo_messaging.Target(topic=topic, server=self._host), endpoints
            )
            # One thread keeps ARP updates in their order.
            server.start(override_pool_size=1)
            self._servers[topic] = server
