"""The running agent, as its control socket, probes and metrics reach it."""

import dataclasses

from l3agent.agent.assembly import Agent
from l3agent.agent.loop import ThreadedLoop
from l3agent.config.agent_settings import AgentSettings
from l3agent.state.dataplane import Dataplane
from l3agent.threads import WatchedThreads


@dataclasses.dataclass(frozen=True)
class AgentView:
    settings: AgentSettings
    loop: ThreadedLoop
    # Other threads read it through `loop.ask`.
    agent: Agent
    dataplane: Dataplane
    threads: WatchedThreads
