"""The running agent, as its control socket, probes and metrics reach it."""

import concurrent.futures
import dataclasses
from collections.abc import Callable
from typing import TypeVar

from l3agent.agent.assembly import Agent
from l3agent.config.settings import AgentSettings
from l3agent.errors import ServerTimeout
from l3agent.rpc.plugin_api import PluginApi
from l3agent.state.dataplane import Dataplane
from l3agent.threads import ThreadedLoop, WatchedThreads

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class AgentView:
    settings: AgentSettings
    loop: ThreadedLoop
    # Other threads read it through `loop.ask`.
    agent: Agent
    dataplane: Dataplane
    threads: WatchedThreads

    def call(self, ask: Callable[[PluginApi], T], patience: float) -> T:
        """For a command's thread, which may not use the broker, and cannot wait as long as the agent."""
        answer: concurrent.futures.Future[T] = concurrent.futures.Future()
        self.loop.post(
            lambda: self.loop.submit(lambda: ask(self.agent.api), answer.set_result, answer.set_exception)
        )
        try:
            return answer.result(patience)
        except TimeoutError:
            raise ServerTimeout(f"no answer within {patience:g} s") from None
