"""The config of one haproxy that serves the metadata requests of many routers."""

import os
from collections.abc import Iterable

from l3agent.config.dataplane_settings import MetadataSettings, RateLimitSettings
from l3agent.dataplane.daemons import accounts, state_files
from l3agent.model.namespace_id import NamespaceId

# Per router, so that a flood fills only its own router's queues.
CONNECTIONS = 256
REQUESTS_AT_BACKEND = 16


def preamble(settings: MetadataSettings, control_socket: str) -> str:
    longest_request = settings.timeout_http_request + 2 * settings.timeout_connect + settings.timeout_server
    return f"""# Written by l3agent.
global
    # Unlike -D, this gives way to a wrapper that keeps haproxy in the foreground.
    daemon
    log /dev/log local0 info
    log-tag haproxy-metadata-proxy
    uid {accounts.user_id(settings.user)}
    gid {accounts.group_id(settings.group)}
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


def _rate_limit(limit: RateLimitSettings | None) -> str:
    if limit is None:
        return ""
    base, burst = limit.base_window_duration, limit.burst_window_duration
    table = f"type {'ip' if limit.ip_version == 4 else 'ipv6'} size 10k expire {max(base, burst)}s"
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
    address = (
        f":::{settings.port} v4v6" if os.path.exists("/proc/sys/net/ipv6") else f"0.0.0.0:{settings.port}"
    )
    limit, backend = _rate_limit(settings.rate_limit), state_files.plain(settings.socket)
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
