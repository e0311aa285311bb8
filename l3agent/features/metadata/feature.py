"""The options of the metadata proxy. A namespace gets it if its rules redirect metadata requests."""

import logging

from l3agent.config.settings import Settings, absolute_path, option
from l3agent.features.feature import Feature

LOG = logging.getLogger(__name__)

_LIMITING = "metadata_rate_limiting"
_TIMEOUT_HELP = "haproxy's timeout of this name, in seconds."


class MetadataSettings(Settings):
    socket: str = option(
        "DEFAULT",
        "$state_path/metadata_proxy",
        "The metadata agent's socket.",
        absolute_path,
        name="metadata_proxy_socket",
    )
    user: str = option("DEFAULT", "", "haproxy's user. If empty, the agent's.", name="metadata_proxy_user")
    group: str = option("DEFAULT", "", "haproxy's group. If empty, the agent's.", name="metadata_proxy_group")
    shards: int = option(
        "l3agent", 8, "How many haproxies share the routers.", name="metadata_shards", min=1, max=256
    )
    timeout_connect: int = option("metadata_haproxy", 30, _TIMEOUT_HELP, min=1)
    timeout_http_request: int = option("metadata_haproxy", 30, _TIMEOUT_HELP, min=1)
    timeout_http_keep_alive: int = option("metadata_haproxy", 30, _TIMEOUT_HELP, min=1)
    timeout_client: int = option("metadata_haproxy", 32, _TIMEOUT_HELP, min=1)
    timeout_server: int = option("metadata_haproxy", 32, _TIMEOUT_HELP, min=1)
    rate_limit_enabled: bool = option(_LIMITING, False, "Limit each guest's metadata requests.")
    ip_versions: list[str] = option(
        _LIMITING, ["4"], "The one family to limit: 4 or 6. Anything else is off."
    )
    base_window_duration: int = option(_LIMITING, 10, "Seconds of the base window.")
    base_query_rate_limit: int = option(_LIMITING, 10, "Most requests in the base window.")
    burst_window_duration: int = option(_LIMITING, 10, "Seconds of the burst window.")
    burst_query_rate_limit: int = option(_LIMITING, 10, "Most requests in the burst window.")

    @property
    def limited_version(self) -> str | None:
        """The IP version whose requests are rate limited, if any."""
        return self.ip_versions[0] if self.rate_limit_enabled and self.ip_versions in (["4"], ["6"]) else None


class MetadataFeature(Feature[None]):
    name = "metadata"
    settings_classes = (MetadataSettings,)
    driver = "l3agent.features.metadata.driver:MetadataDriver"

    def validate(self) -> None:
        settings = MetadataSettings(self.conf)
        if settings.rate_limit_enabled and not settings.limited_version:
            LOG.warning("Metadata is not rate limited: [%s] ip_versions must be 4 or 6", _LIMITING)
