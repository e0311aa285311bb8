"""The privsep context, and its one entry point."""

from oslo_privsep import capabilities, priv_context

from l3agent.errors import DataplaneError, one_line
from l3agent.privsep import wire
from l3agent.state.dataplane import Dataplane

CONTEXT = priv_context.PrivContext(
    "l3agent.privsep",
    cfg_section="privsep_l3agent",
    capabilities=[
        capabilities.CAP_NET_ADMIN,
        capabilities.CAP_NET_RAW,
        # The events of other namespaces.
        capabilities.CAP_NET_BROADCAST,
        # Namespaces and their mounts.
        capabilities.CAP_SYS_ADMIN,
        # The files and processes of daemons that run as other users.
        capabilities.CAP_CHOWN,
        capabilities.CAP_DAC_OVERRIDE,
        capabilities.CAP_KILL,
    ],
)

# Filled in the privileged process alone.
served: list[Dataplane] = []


@CONTEXT.entrypoint
def call(method: str, arguments: bytes) -> bytes:
    try:
        return wire.serve(served[0], method, arguments)
    except DataplaneError:
        raise
    except Exception as error:
        # privsep can rebuild only simple exceptions on the other side.
        raise DataplaneError(one_line(error)) from error
