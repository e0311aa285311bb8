"""The cloud as `--cloud` reaches it: Neutron's API as an administrator, and the agents through the broker."""

import argparse
import concurrent.futures
import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from l3agent import loading
from l3agent.cli import arguments, invocation
from l3agent.cli.schedule import Resource, l3_agents
from l3agent.errors import L3AgentError, NoListener, ServerTimeout
from l3agent.model import component_protocol
from l3agent.rpc.client import CommandRpcClient
from l3agent.rpc.plugin_api import DIAGNOSIS_TOPIC, AgentApi

_AT_ONCE = 256


class NoAnswer(L3AgentError):
    """A host's agent has not answered a command. The text names the host, and says why."""


class Cloud:
    def __init__(self, network: Any, rpc: CommandRpcClient) -> None:
        # openstacksdk's proxy for Neutron.
        self.network, self._rpc = network, rpc
        self._agents: dict[str, Resource | None] = {}

    def hosts(self) -> list[str]:
        """All that have an L3 agent."""
        listed = {agent.host: agent for agent in l3_agents(self.network)}
        self._agents.update(listed)
        return list(listed)

    def agent_on(self, host: str) -> Resource | None:
        if host not in self._agents:
            self._agents[host] = next(iter(self.network.agents(agent_type="L3 agent", host=host)), None)
        return self._agents[host]

    def ask(self, host: str, command: str, timeout: float, **given: object) -> Any:
        """Give a host's agent a command. Any thread may call it."""
        if (agent := self.agent_on(host)) is None:
            raise NoAnswer(f"{host} has no L3 agent")
        if not component_protocol.speaks_components(agent.configuration):
            raise NoAnswer(f"{host} runs the stock agent")
        try:
            return AgentApi(self._rpc, host, DIAGNOSIS_TOPIC).ask(command, timeout, **given)
        except ServerTimeout:
            state = "" if agent.is_alive else ", and Neutron has it as down"
            raise NoAnswer(f"the agent on {host} did not answer within {timeout:g} s{state}") from None
        except NoListener:
            raise NoAnswer(f"the agent on {host} is not running, or is older than this command") from None
        except L3AgentError as error:
            raise NoAnswer(error.cause) from None

    def ask_each(
        self, hosts: Iterable[str], command: str, timeout: float, **given: object
    ) -> tuple[dict[str, Any], dict[str, str]]:
        """Ask hosts side by side. Returns the answers, and why the others gave none, both by host."""
        answers, silent = {}, {}
        with concurrent.futures.ThreadPoolExecutor(_AT_ONCE) as pool:
            asked = {host: pool.submit(self.ask, host, command, timeout, **given) for host in hosts}
        for host, future in asked.items():
            try:
                answers[host] = future.result()
            except NoAnswer as error:
                silent[host] = error.cause
        return answers, silent


@contextlib.contextmanager
def connect(given: argparse.Namespace) -> Iterator[Cloud]:
    """Reach the cloud that a command's `--os-cloud` and config flags name, if all of it can be seen."""
    rpc = CommandRpcClient(loading.load(invocation.choose(given.config).config))
    rpc.reach_broker()
    with arguments.connect(given.os_cloud) as connection:
        yield Cloud(connection.network, rpc)


def ask_all(
    given: argparse.Namespace, command: str, timeout: float, **values: object
) -> tuple[dict[str, Any], list[dict[str, str]]]:
    """Ask every host that has an L3 agent. Returns the answers by host, and the JSON's `missing`."""
    with connect(given) as cloud:
        answers, silent = cloud.ask_each(cloud.hosts(), command, timeout, **values)
    return answers, [{"host": host, "reason": reason} for host, reason in silent.items()]
