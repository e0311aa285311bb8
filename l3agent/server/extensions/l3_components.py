"""Tells REST clients that the plugin is on. It adds no resource and no attribute."""

from neutron_lib.api import extensions

from l3agent.model import component_protocol


class L3_components(extensions.ExtensionDescriptor):
    @classmethod
    def get_name(cls) -> str:
        return "L3 components"

    @classmethod
    def get_alias(cls) -> str:
        return component_protocol.EXTENSION_ALIAS

    @classmethod
    def get_description(cls) -> str:
        return "The centralized and distributed components of a DVR router are bound separately"

    @classmethod
    def get_updated(cls) -> str:
        return "2026-12-25T00:00:00-00:00"
