"""What the firewall needs of the config and the server, and what a takeover would change."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from l3agent.config import derive, services
from l3agent.config.conf import Conf
from l3agent.errors import L3AgentError, MalformedInput, ServerTimeout, one_line
from l3agent.features.firewall import server as firewall
from l3agent.features.firewall.feature import where_verdicts_differ
from l3agent.model.router import parse_router
from l3agent.rpc.plugin_api import PluginApi
from l3agent.state.diagnostics import CheckResult, Level


def of_config(conf: Conf) -> Iterator[CheckResult]:
    if services.FIREWALL in conf.agent.extensions and not conf.fwaas.enabled:
        text = "[fwaas] enabled is off, so no firewall group has any effect"
        yield CheckResult("firewall", "warning", text, "turn it on, or remove the extension")
    if (log := derive.network_log(conf)) and log.path:
        path = Path(log.path).absolute()
        if not os.access(path if path.exists() else path.parent, os.W_OK) or path.is_dir():
            text = f"[network_log] local_output_log_base: cannot write {path}"
            yield CheckResult("log", "error", text, "give it to the agent's user")


def _firewall(conf: Conf, server: PluginApi) -> Iterator[CheckResult]:
    try:
        filtered = {port for group in firewall.all_groups(server) for port in group.ports}
        routers = server.sync_classic(None).routers if filtered else []
    except L3AgentError as error:
        # A large cloud may take longer over these calls than `doctor` waits.
        level: Level = "warning" if isinstance(error, ServerTimeout) else "error"
        yield CheckResult("firewall", level, one_line(error), "check the server's firewall_v2 plugin")
        return
    yield CheckResult("firewall", "ok", f"firewall_verdicts is {conf.l3agent.firewall_verdicts}")
    for raw in routers:
        # `status` names a malformed router.
        with contextlib.suppress(MalformedInput):
            router = parse_router(raw)
            if difference := where_verdicts_differ(router, filtered):
                text = f"router {router.id} ({router.name or 'no name'}): {difference}"
                yield CheckResult(
                    "firewall", "warning", text, "tell its owner before you change firewall_verdicts"
                )


def of_server(conf: Conf, server: PluginApi) -> Iterator[CheckResult]:
    if services.FIREWALL in services.extensions(conf):
        yield from _firewall(conf, server)
