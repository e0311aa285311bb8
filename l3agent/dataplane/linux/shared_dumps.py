"""Lets the passes of a batch share the reads of `fip-` in which the kernel would go through every router."""

import time

from l3agent.dataplane.linux.netlink import Dumper

# By request: when it was sent, and the answer.
_Answers = dict[tuple[int, bytes], tuple[float, list[bytes]]]


class _Reader:
    def __init__(self, answers: _Answers, netlink: Dumper, began: float) -> None:
        self._answers, self._netlink, self._began = answers, netlink, began

    def dump(self, kind: int, body: bytes) -> list[bytes]:
        found = self._answers.get((kind, body))
        if found is None or found[0] <= self._began:
            found = self._answers[kind, body] = time.monotonic(), self._netlink.dump(kind, body)
        return found[1]


class SharedDumps:
    """A pass gets no answer from before it began. A later change has its event, and another pass."""

    def __init__(self) -> None:
        self._answers: dict[str, _Answers] = {}

    def for_pass(self, namespace: str, netlink: Dumper, began: float) -> Dumper:
        return _Reader(self._answers.setdefault(namespace, {}), netlink, began)

    def forget(self, namespace: str) -> None:
        self._answers.pop(namespace, None)
