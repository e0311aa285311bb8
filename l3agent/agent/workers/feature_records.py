"""What a feature keeps of each router across a reboot: a directory with a file for each."""

import contextlib
import logging
import os
import shutil
from collections.abc import Iterator, MutableMapping

from l3agent import files

LOG = logging.getLogger(__name__)

_DIRECTORY, _SUFFIX = "l3agent.records", ".json"


def discard(state_path: str) -> None:
    """Delete all features' records, which go out of date while another agent has the host."""
    shutil.rmtree(os.path.join(state_path, _DIRECTORY), ignore_errors=True)


class FeatureRecords(MutableMapping[str, str]):
    """Text by router id. A record that cannot be read or replaced counts as missing."""

    def __init__(self, state_path: str, feature: str) -> None:
        self._directory = os.path.join(state_path, _DIRECTORY, feature)
        self._has_warned = False

    def _path(self, router_id: str) -> str:
        return os.path.join(self._directory, router_id + _SUFFIX)

    def __getitem__(self, router_id: str) -> str:
        with contextlib.suppress(OSError):
            if (text := files.read(self._path(router_id))) is not None:
                return text
        raise KeyError(router_id)

    def __setitem__(self, router_id: str, text: str) -> None:
        try:
            files.write(self._path(router_id), text, 0o600)
        except OSError as error:
            del self[router_id]
            if not self._has_warned:
                LOG.warning("What is known of the routers will not outlast a restart: %s", error)
            self._has_warned = True

    def __delitem__(self, router_id: str) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._path(router_id))

    def __iter__(self) -> Iterator[str]:
        with contextlib.suppress(OSError):
            names = os.listdir(self._directory)
            yield from (name.removesuffix(_SUFFIX) for name in names if name.endswith(_SUFFIX))

    def __len__(self) -> int:
        return sum(1 for _ in self)
