"""The options that the code reads by name, with their types. A test holds them to `options`.

mypy lets any name pass on oslo.config's own object.
"""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

from l3agent.model.agent_modes import AgentMode


class AgentGroup(Protocol):
    extensions: list[str]
    root_helper: str
    use_random_fully: bool


class OwnGroup(Protocol):
    backend: str | None
    trusted_external_sources: list[str]
    metadata_ipv4_address: str
    metadata_ipv6_address: str


class Conf(Protocol):
    agent: AgentGroup
    l3agent: OwnGroup

    agent_mode: AgentMode
    enable_metadata_proxy: bool
    handle_internal_only_routers: bool
    host: str
    interface_driver: str
    ipv6_gateway: str
    metadata_port: int
    rpc_response_max_timeout: int
    state_path: str

    # Those of the libraries.
    default_config_dirs: list[str]
    default_config_files: list[str]
    log_config_append: str | None
    log_dir: str | None
    log_file: str | None
    rpc_response_timeout: int
    use_journal: bool

    mutate_config_files: Callable[[], object]

    def __getitem__(self, name: str) -> Any: ...

    def __iter__(self) -> Iterator[str]: ...


def for_library(conf: Conf) -> Any:
    """The object as oslo.config's, to hand to a library or to register options on."""
    return conf
