"""Keep Neutron from replacing this plugin with the stock one.

The port forwarding and conntrack helper plugins require `router` by name. Neutron would then build a
stock L3 plugin as well, and whichever is built last silently wins.
"""

from typing import Any

from neutron import manager
from neutron.extensions import l3
from neutron_lib.plugins import constants as plugin_types
from neutron_lib.plugins import directory
from oslo_config import cfg

from l3agent.errors import ConfigError

_STOCK_NAME = "router"


def _refuse(problem: str) -> ConfigError:
    return ConfigError(
        f"service_plugins: {problem}. List l3agent-router first, in place of {_STOCK_NAME}"
        f" (it is now: {','.join(cfg.CONF.service_plugins)})"
    )


def claim_l3_service(plugin_class: type) -> None:
    """Call before building the plugin."""
    listed: dict[str, Any] = {
        name: manager.NeutronManager.load_class_for_provider("neutron.service_plugins", name)
        for name in cfg.CONF.service_plugins
        if name
    }
    for name, other in listed.items():
        if issubclass(other, l3.RouterPluginBase) and other is not plugin_class:
            raise _refuse(f"{name} is a second L3 plugin")
    if directory.get_plugin(plugin_types.L3):
        raise _refuse("a plugin listed before l3agent-router has loaded the stock L3 plugin")
    for loaded in directory.get_plugins().values():
        if vars(loaded).get("l3_plugin", ...) is None:
            raise _refuse(f"{loaded.__class__.__name__} needs the L3 plugin but is listed before it")
    for other in listed.values():
        if _STOCK_NAME in getattr(other, "required_service_plugins", ()):
            other.required_service_plugins = [n for n in other.required_service_plugins if n != _STOCK_NAME]


def check_l3_service(plugin: object) -> None:
    """Call once all plugins are loaded."""
    if not isinstance(directory.get_plugin(plugin_types.L3), type(plugin)):
        raise _refuse("another plugin has replaced l3agent-router")
