"""One haproxy that serves the metadata requests of many routers: its files, commands and config."""

import os
import resource
from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta

from l3agent.config.settings import DataplaneSettings
from l3agent.dataplane.daemons import state_files
from l3agent.dataplane.daemons.launcher import Command
from l3agent.dataplane.daemons.programs import DaemonProgram
from l3agent.features.metadata.feature import MetadataSettings
from l3agent.model.components import NamespaceId
from l3agent.state.network import TRIAL_ID

# Per router, so that a flood fills only its own router's queues.
CONNECTIONS = 256
REQUESTS_AT_BACKEND = 16
_MAX_CONNECTIONS = 16384
_Shard = Annotated[str, Meta(pattern=rf"^([0-9]{{1,3}}|{TRIAL_ID})\Z")]


def shards_directory(settings: DataplaneSettings) -> str:
    return f"{settings.keeper_path or settings.state_path}/l3agent/metadata"


HAPROXY = DaemonProgram(
    "haproxy",
    marker=lambda settings: f"-f {shards_directory(settings)}/",
    directory=lambda settings: ("keeper_path", shards_directory(settings)),
    lowest_version="2.4",
    # It opens its listeners in the namespaces by itself.
    runs_in_namespace=False,
)


class ShardPaths:
    def __init__(self, settings: DataplaneSettings, shard: str) -> None:
        self.directory = shards_directory(settings)
        self.config, self.pid, self.socket, self.record = (
            f"{self.directory}/{shard}.{suffix}" for suffix in ("cfg", "pid", "sock", "json")
        )
        # haproxy is given the socket relative to its directory, because a socket's path has a low limit.
        self.socket_name = os.path.basename(self.socket)


class _HaproxyCommand(Command, frozen=True):
    """`namespace` is any of the shard's members. A wrapper needs one, and haproxy itself does not."""

    program = HAPROXY

    shard: _Shard

    def process_tag(self) -> str:
        return f"haproxy-metadata-{self.shard}"


class StartHaproxy(_HaproxyCommand, frozen=True):
    starts_daemon = True

    members: Annotated[int, Meta(ge=1)]
    # Take the listeners of the process that runs.
    inherit: bool

    def arguments(self, settings: DataplaneSettings) -> list[str]:
        paths = ShardPaths(settings, self.shard)
        # Each member takes two descriptors, and so does each connection.
        room = (resource.getrlimit(resource.RLIMIT_NOFILE)[1] - 2 * self.members - 100) // 2
        connections = max(min(self.members * CONNECTIONS, _MAX_CONNECTIONS, room), 64)
        words = ["-f", paths.config, "-C", paths.directory, "-n", str(connections), "-p", paths.pid]
        return words + (["-x", paths.socket_name] if self.inherit else [])


class CheckHaproxyConfig(_HaproxyCommand, frozen=True):
    def arguments(self, settings: DataplaneSettings) -> list[str]:
        return ["-c", "-f", ShardPaths(settings, self.shard).config]


def preamble(host: DataplaneSettings, control_socket: str) -> str:
    settings = host.of(MetadataSettings)
    longest_request = settings.timeout_http_request + 2 * settings.timeout_connect + settings.timeout_server
    return f"""# Written by l3agent.
global
    # Unlike -D, this gives way to a wrapper that keeps haproxy in the foreground.
    daemon
    log /dev/log local0 info
    log-tag haproxy-metadata-proxy
    uid {state_files.user_id(settings.user or str(host.uid))}
    gid {state_files.group_id(settings.group or str(host.gid))}
    nbthread 1
    stats socket unix@{control_socket} mode 600 level admin expose-fd listeners
    hard-stop-after {longest_request}s
.if version_atleast(2.6)
.if feature(OPENSSL)
    # Nothing uses haproxy's own HTTP client, and loading certificates for it is most of a start.
    httpclient.ssl.verify none
.endif
.endif

defaults
    mode http
    log global
    option httplog
    option dontlognull
    option http-server-close
    option http-buffer-request
.if version_atleast(2.6)
    option idle-close-on-response
.endif
    retries 3
    maxconn {CONNECTIONS}
    backlog 1024
    timeout connect {settings.timeout_connect}s
    timeout http-request {settings.timeout_http_request}s
    timeout http-keep-alive {settings.timeout_http_keep_alive}s
    timeout client {settings.timeout_client}s
    timeout server {settings.timeout_server}s
"""


def _rate_limit(limit: MetadataSettings) -> str:
    if not limit.limited_version:
        return ""
    base, burst = limit.base_window_duration, limit.burst_window_duration
    table = f"type {'ip' if limit.limited_version == '4' else 'ipv6'} size 10k expire {max(base, burst)}s"
    return f"""    stick-table {table} store http_req_rate({base}s),gpc0_rate({burst}s)
    http-request track-sc0 src
    http-request sc-inc-gpc0(0)
    http-request deny deny_status 429 if {{ sc_http_req_rate(0) gt {limit.base_query_rate_limit} }}
    http-request deny deny_status 429 if {{ sc_gpc0_rate(0) gt {limit.burst_query_rate_limit} }}
"""


def listeners(settings: MetadataSettings, names: Iterable[NamespaceId]) -> str:
    """A section per namespace.

    The metadata agent reads `_` in a header's name as `-`, so such headers go. It also reads only the start
    of a request. The router's id therefore comes last: padding that cuts the address short loses the id too.
    """
    port = settings.conf.metadata_port
    address = f":::{port} v4v6" if os.path.exists("/proc/sys/net/ipv6") else f"0.0.0.0:{port}"
    limit, backend = _rate_limit(settings), state_files.plain(settings.socket)
    return "".join(
        f"""
listen {name}
    bind {address} namespace {name}
{limit}    http-request del-header _ -m sub
    http-request del-header x-neutron- -m beg
    http-request set-header X-Forwarded-For %[src,regsub(^::ffff:,)]
    http-request set-header X-Neutron-Router-ID {name.owner_id}
    server metadata unix@{backend} maxconn {REQUESTS_AT_BACKEND}
"""
        for name in sorted(names)
    )
