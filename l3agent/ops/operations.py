"""The control socket, the probes and the link to systemd, started and stopped with the agent."""

from l3agent.agent.core import Agent
from l3agent.agent.pacing import keep_running
from l3agent.ops import status
from l3agent.ops.control import ControlSocket


class Operations:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._control = ControlSocket(agent.conf.state_path, {"status": self.status})

    def start(self) -> None:
        keep_running("The control socket", self._control.accept, self._agent.stopping)

    def close(self) -> None:
        self._control.close()

    def status(self, router: str | None) -> status.Status:
        answer = status.read(self._agent, set())
        if router is not None:
            router_id = status.find_router(answer.components, router)
            answer.components = [row for row in answer.components if row.router_id == router_id]
        return answer
