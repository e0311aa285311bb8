"""What the service keeps on disk: router info, for a restart during an outage, and features' records."""

import contextlib
import logging
import os
import shutil
from collections.abc import Container, Iterable, Iterator, MutableMapping, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from l3agent import files
from l3agent.errors import MalformedInput, one_line
from l3agent.features.feature import Feature
from l3agent.model.components import ComponentType, NamespaceId
from l3agent.model.host import HostSettings
from l3agent.model.parsing import parse
from l3agent.model.router import RouterInfo, parse_fields
from l3agent.model.values import Value, encode_text

LOG = logging.getLogger(__name__)
_RECORDS, _SUFFIX = "l3agent.records", ".json"
# In format 1, features' fields lie among the router's own keys, and an empty one may stand for unknown.
FORMAT = 2
_READABLE = (1, 2)
DIRECTORY = "l3agent.routers"
_BOOT_ID = "/proc/sys/kernel/random/boot_id"


def discard_records(state_path: str) -> None:
    """Delete all features' records, which go out of date while another agent has the host."""
    shutil.rmtree(os.path.join(state_path, _RECORDS), ignore_errors=True)


class FeatureRecords(MutableMapping[str, str]):
    """A feature's text for each router, in files that outlast a reboot. A bad file counts as missing."""

    def __init__(self, state_path: str, feature: str) -> None:
        self._directory = os.path.join(state_path, _RECORDS, feature)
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


class _Header(Value, frozen=True):
    format: int
    # After a reboot the router may have moved, and its ports are unwired.
    boot_id: str
    host: str
    mode: str


class _SavedRouter(_Header, frozen=True):
    component: ComponentType
    info: RouterInfo


def discard(state_path: str, keep: Container[str] = ()) -> None:
    """Delete the saved routers. They go out of date when anything else programs the host."""
    directory = os.path.join(state_path, DIRECTORY)
    with contextlib.suppress(OSError):
        for name in os.listdir(directory):
            if name.removesuffix(".json") not in keep:
                os.unlink(os.path.join(directory, name))
        os.rmdir(directory)


class SavedRouters:
    """Each component's last confirmed router info, on disk, for a restart while the server is away.

    A file is written before its namespace changes, so it is never older than the host.

    Where it can be neither written nor removed, the namespace's stamp says that its file is out of date.

    No file is flushed to the disk, as none is used after a reboot.
    """

    def __init__(self, state_path: str, host: HostSettings, features: Sequence[Feature[Any]]) -> None:
        self._state_path, self._directory = state_path, os.path.join(state_path, DIRECTORY)
        self._header = _Header(FORMAT, (files.read(_BOOT_ID) or "").strip(), host.name, host.mode)
        self._features = {feature.name: feature for feature in features if feature.saved_as}
        self._fields = {key: kind for feature in features for key, kind in feature.router_fields.items()}
        self._complained = False

    def records(self, feature: str) -> MutableMapping[str, str]:
        return FeatureRecords(self._state_path, feature)

    def _path(self, name: NamespaceId) -> str:
        return os.path.join(self._directory, f"{name}.json")

    def save(self, name: NamespaceId, component: ComponentType, info: RouterInfo) -> bool:
        """Write a component's file. Returns False if an older file is still there."""
        features = {
            feature: self._features[feature].without_secrets(data)
            for feature, data in info.features.items()
            if feature in self._features
        }
        header = msgspec.structs.asdict(self._header)
        saved = _SavedRouter(**header, component=component, info=replace(info, features=features))
        text = msgspec.json.encode(saved, enc_hook=encode_text).decode()
        try:
            if files.read(self._path(name)) != text:
                files.write(self._path(name), text, 0o600)
        except OSError as error:
            self.remove(name)
            if not self._complained:
                LOG.warning("Routers will not be repaired after a restart during an outage: %s", error)
            self._complained = True
            return not os.path.lexists(self._path(name))
        return True

    def remove(self, name: NamespaceId) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._path(name))

    def load(self, names: Iterable[NamespaceId]) -> list[tuple[ComponentType, RouterInfo]]:
        # An earlier release left no mark on a namespace whose file it could not replace.
        if not os.access(self._directory, os.W_OK):
            return []
        found = []
        for name in names:
            try:
                if saved := self._read(name):
                    found.append(saved)
            except (OSError, MalformedInput, msgspec.DecodeError, RecursionError) as error:
                LOG.warning("Ignored %s: %s", self._path(name), one_line(error))
        return found

    def _read(self, name: NamespaceId) -> tuple[ComponentType, RouterInfo] | None:
        text = files.read(self._path(name))
        if text is None:
            return None
        raw = msgspec.json.decode(text)
        header = parse(raw, _Header, "its header")
        if header.format not in _READABLE or replace(header, format=FORMAT) != self._header:
            return None
        saved = parse(raw, _SavedRouter, "its router")
        if NamespaceId.of(saved.info.router.id, saved.component) != name:
            raise MalformedInput("it describes another namespace")
        features = {
            feature: parse(data, self._features[feature].saved_as, feature)
            for feature, data in saved.info.features.items()
            if feature in self._features
        }
        fields = parse_fields(
            saved.info.router.feature_fields or raw["info"]["router"], self._fields, "its router"
        )
        router = replace(saved.info.router, feature_fields=fields)
        return saved.component, replace(saved.info, router=router, features=features)
