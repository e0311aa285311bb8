"""JSON over a keystoneauth adapter, be it Nova's or openstacksdk's, with paging and plain errors."""

import urllib.parse
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import keystoneauth1.exceptions
import msgspec

from l3agent.errors import L3AgentError, MalformedInput, one_line

T = TypeVar("T")

_DEFAULT_TIMEOUT = 60


class ApiError(L3AgentError):
    """A REST call failed. `status` is None if there was no answer."""

    def __init__(self, message: str, service: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        # Without a URL or the service's own words, so that a tenant may read it.
        self.summary = f"{service} answered with status {status}" if status else f"{service} did not answer"


class Rest:
    def __init__(self, name: str, adapter: Any, prefix: str = "", **options: Any) -> None:
        """`options`, such as `microversion`, go to the adapter with each request."""
        self.name = name
        self._adapter = adapter
        self._prefix = prefix
        self._options = options
        if adapter.session.timeout is None:
            self._options["timeout"] = _DEFAULT_TIMEOUT

    def request(self, method: str, path: str, body: object = None, query: object = None) -> Any:
        try:
            reply = self._adapter.request(
                self._prefix + path,
                method,
                json=body,
                params=query,
                headers={"Accept": "application/json"},
                raise_exc=False,
                **self._options,
            )
        except keystoneauth1.exceptions.ClientException as error:
            raise ApiError(
                f"{self.name} did not answer {method} {path}: {one_line(error)}", self.name
            ) from error
        if reply.status_code >= 300:
            detail = " ".join(reply.text.split())[:300]
            message = f"{self.name} answered {method} {path} with {reply.status_code}: {detail}"
            raise ApiError(message, self.name, reply.status_code)
        try:
            return reply.json()
        except ValueError:
            raise MalformedInput(
                f"{self.name} answered {method} {path} with something other than JSON"
            ) from None

    def get(self, path: str, kind: type[T], key: str | None = None) -> T:
        reply = self.request("GET", path)
        return self.parse(self._field(reply, key, path) if key else reply, kind, path)

    def find(self, path: str, kind: type[T], key: str | None = None) -> T | None:
        try:
            return self.get(path, kind, key)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    def collect(self, path: str, key: str, kind: type[T], **query: object) -> list[T]:
        """The items of all pages."""
        return [self.parse(item, kind, path) for item in self._items(path, key, query)]

    def parse(self, value: object, kind: type[T], path: str) -> T:
        try:
            return msgspec.convert(value, kind)
        except msgspec.ValidationError as error:
            raise MalformedInput(f"{self.name}'s reply for {path} is not as expected: {error}") from None

    def _items(self, path: str, key: str, query: Mapping[str, object]) -> Iterator[object]:
        seen = set()
        while True:
            page = self.request("GET", path, query=query)
            yield from self.parse(self._field(page, key, path), list[object], path)
            links = self.parse(page.get(f"{key}_links", []), list[dict[str, str]], path)
            following = next((link.get("href") for link in links if link.get("rel") == "next"), None)
            if not following:
                return
            if following in seen:
                raise MalformedInput(f"{self.name}'s pages for {path} go round in a circle")
            seen.add(following)
            # Behind a proxy a link's host can be wrong, and the token must go nowhere else.
            query = {**query, **urllib.parse.parse_qs(urllib.parse.urlsplit(following).query)}

    def _field(self, reply: object, key: str, path: str) -> object:
        if not isinstance(reply, dict) or key not in reply:
            raise MalformedInput(f"{self.name}'s reply for {path} has no '{key}'")
        return reply[key]
