"""The /31 of each router's veth pair into `fip-`. The kernel is the record: there is no file to trust."""

import zlib

from neutron_lib import constants

from l3agent.errors import L3AgentError
from l3agent.model.values import IP, Cidr
from l3agent.state.names import device_name

_POOL = Cidr(constants.DVR_FIP_LL_CIDR)
_PAIRS = 2**_POOL.host_bits // 2


class LinkPairs:
    """For one `fip-` namespace."""

    def __init__(self) -> None:
        self._by_device: dict[str, Cidr] = {}
        self._taken: set[Cidr] = set()

    def adopt(self, found: dict[str, Cidr]) -> None:
        for device, pair in found.items():
            if _POOL.holds(pair.ip) and pair not in self._taken and device not in self._by_device:
                self._by_device[device] = pair
                self._taken.add(pair)

    def of(self, router_id: str) -> Cidr:
        device = device_name("fpr", router_id)
        if device not in self._by_device:
            # Starting from the id gives a router the same pair again after a reboot, as a rule.
            start, first = zlib.crc32(router_id.encode()), _POOL.ip.number
            numbers = (first + (start + step) % _PAIRS * 2 for step in range(_PAIRS))
            pairs = (IP.from_bytes(number.to_bytes(4)).with_length(31) for number in numbers)
            free = next((pair for pair in pairs if pair not in self._taken), None)
            if free is None:
                raise L3AgentError(f"the external network already has {_PAIRS} routers on this host")
            self.adopt({device: free})
        return self._by_device[device]

    def release(self, router_id: str) -> bool:
        pair = self._by_device.pop(device_name("fpr", router_id), None)
        if pair:
            self._taken.discard(pair)
        return pair is not None
