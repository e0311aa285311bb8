"""The options of the metadata proxy. A namespace gets it if its rules redirect metadata requests."""

import logging
from typing import Any

from oslo_config import cfg

from l3agent.config.settings import Settings, absolute_path, option
from l3agent.features.feature import Feature

LOG = logging.getLogger(__name__)

_LIMITING = "metadata_rate_limiting"


def _timeout(name: str, default: int) -> Any:
    text = "haproxy's timeout of this name, in seconds."
    return option(cfg.IntOpt(f"timeout_{name}", default=default, min=1, help=text), "metadata_haproxy")


class MetadataSettings(Settings):
    socket: str = option(
        cfg.StrOpt(
            "metadata_proxy_socket", default="$state_path/metadata_proxy", help="The metadata agent's socket."
        ),
        convert=absolute_path,
    )
    user: str = option(
        cfg.StrOpt("metadata_proxy_user", default="", help="haproxy's user. If empty, the agent's.")
    )
    group: str = option(
        cfg.StrOpt("metadata_proxy_group", default="", help="haproxy's group. If empty, the agent's.")
    )
    shards: int = option(
        cfg.IntOpt(
            "metadata_shards", default=8, min=1, max=256, help="How many haproxies share the routers."
        ),
        "l3agent",
    )
    timeout_connect: int = _timeout("connect", 30)
    timeout_http_request: int = _timeout("http_request", 30)
    timeout_http_keep_alive: int = _timeout("http_keep_alive", 30)
    timeout_client: int = _timeout("client", 32)
    timeout_server: int = _timeout("server", 32)
    rate_limit_enabled: bool = option(
        cfg.BoolOpt("rate_limit_enabled", default=False, help="Limit each guest's metadata requests."),
        _LIMITING,
    )
    ip_versions: list[str] = option(
        cfg.ListOpt(
            "ip_versions", default=["4"], help="The one family to limit: 4 or 6. Anything else is off."
        ),
        _LIMITING,
    )
    base_window_duration: int = option(
        cfg.IntOpt("base_window_duration", default=10, help="Seconds of the base window."), _LIMITING
    )
    base_query_rate_limit: int = option(
        cfg.IntOpt("base_query_rate_limit", default=10, help="Most requests in the base window."), _LIMITING
    )
    burst_window_duration: int = option(
        cfg.IntOpt("burst_window_duration", default=10, help="Seconds of the burst window."), _LIMITING
    )
    burst_query_rate_limit: int = option(
        cfg.IntOpt("burst_query_rate_limit", default=10, help="Most requests in the burst window."), _LIMITING
    )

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
