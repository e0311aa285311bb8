"""The connection to a cloud's REST APIs, configured by `clouds.yaml` and `OS_*` variables."""

import argparse
import contextlib
from collections.abc import Iterator
from typing import Any

from l3agent.errors import L3AgentError, one_line


def add_cloud_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--os-cloud", metavar="NAME", help="the entry of clouds.yaml (default: $OS_CLOUD)")


@contextlib.contextmanager
def connect(cloud: str | None) -> Iterator[Any]:
    """Yield an openstacksdk connection, and turn its errors into ours."""
    import keystoneauth1.exceptions
    import openstack

    try:
        with openstack.connect(cloud=cloud, app_name="l3agent") as connection:
            yield connection
    except (openstack.exceptions.SDKException, keystoneauth1.exceptions.ClientException) as error:
        raise L3AgentError(f"{one_line(error)} (check --os-cloud, clouds.yaml and OS_* variables)") from error
