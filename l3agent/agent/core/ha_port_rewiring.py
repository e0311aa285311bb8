"""After a reboot, the HA ports are unwired, while the server still calls them active."""

import logging

from l3agent.errors import ServerTimeout, ServerUnreachable, one_line
from l3agent.loop import Loop, Retries
from l3agent.rpc.plugin_api import PluginApi

LOG = logging.getLogger(__name__)

_ATTEMPTS = 5


class HaPortRewiring:
    """keepalived would take over on such a port, so it is held until the server has marked them down."""

    def __init__(self, loop: Loop, api: PluginApi) -> None:
        self._loop, self._api = loop, api
        self._retries = Retries(loop, "Rewiring the HA ports", self.start, longest=30)
        self._refusals = 0
        self.is_needed = False

    def start(self) -> None:
        if self.is_needed:
            self._loop.submit(self._api.rewire_ha_ports, lambda _: self._finish(), self._failed)

    def _failed(self, error: Exception) -> None:
        self._refusals += not isinstance(error, ServerUnreachable) or isinstance(error, ServerTimeout)
        if self._refusals < _ATTEMPTS:
            self._retries.failed(error)
        else:
            LOG.error("keepalived starts without the HA ports having been rewired: %s", one_line(error))
            self._finish()

    def _finish(self) -> None:
        self.is_needed = False
