"""The names that are ours. They are the stock agent's, because other agents and tools depend on them."""

import re
from typing import Annotated

from msgspec import Meta
from neutron_lib import constants

_DEVICE = r"(?:(?:qr|qg|sg|fg|ha)-[0-9a-f-]{11}|(?:rfp|fpr)-[0-9a-f-]{10})"

DEVICE = re.compile(_DEVICE)
# `doctor` tries the daemons under an id that is no router's, and ends in a number. It is shaped like a UUID
# because Kolla's wrapper picks that out of radvd's arguments, and enters the `qrouter-` of that id.
TRIAL_PREFIX = "doctor00-0000-0000-0000-"
TRIAL_ID = rf"{TRIAL_PREFIX}[0-9]{{12}}"
TRIAL_NAMESPACE = re.compile(rf"qrouter-{TRIAL_ID}")
DeviceName = Annotated[str, Meta(pattern=rf"^{_DEVICE}\Z")]
# In a routing rule, `lo` stands for what the namespace sends itself.
RuleDevice = Annotated[str, Meta(pattern=rf"^(?:{_DEVICE}|lo)\Z")]
SysctlName = Annotated[
    str,
    Meta(
        pattern=r"^net/(ipv4/(ip_forward|ip_nonlocal_bind)|"
        r"netfilter/nf_conntrack_(tcp_be_liberal|tcp_loose|events|timestamp)"
        rf"|ipv[46]/(conf|neigh)/(all|default|{_DEVICE})/[a-z_]+)\Z"
    ),
]


def device_name(prefix: str, identifier: str) -> str:
    return f"{prefix}-{identifier}"[: constants.LINUX_DEV_LEN]


def is_port(device: str) -> bool:
    """Whether the device is a Neutron port of ours, rather than a veth between our namespaces."""
    return device[2:3] == "-" and DEVICE.fullmatch(device) is not None


def outer_name(device: str) -> str:
    """The host's end of a port that is a veth pair."""
    return f"tap{device[3:]}"
