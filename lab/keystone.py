"""Keystone, for a lab whose requests are to be a tenant's."""

import functools
from collections.abc import Callable
from typing import Any

import requests
from keystoneauth1 import identity, session

from lab import config
from lab.config import Config
from lab.namespaces import Machine
from lab.release import VENV
from lab.waiting import DEADLINE, wait_for

PORT = 5000
URL = f"http://127.0.0.1:{PORT}/v3"
REGION = "lab"
ADMINISTRATOR = {
    "auth_url": URL,
    "username": "admin",
    "password": "lab",
    "project_name": "admin",
    "user_domain_name": "Default",
    "project_domain_name": "Default",
}

# Keystone parses the command line as it is imported, so it cannot be given to waitress-serve.
_SERVE = f"import waitress, keystone.wsgi.api as k; waitress.serve(k.application, listen='127.0.0.1:{PORT}')"


class Keystone:
    def __init__(self, machine: Machine, sql: Callable[[str], object]) -> None:
        self._machine, self._sql = machine, sql
        self.service = machine.service("keystone")

    @functools.cached_property
    def _session(self) -> session.Session:
        direct = requests.Session()
        direct.trust_env = False
        arguments: dict[str, Any] = ADMINISTRATOR
        return session.Session(identity.V3Password(**arguments), direct, timeout=DEADLINE)

    def request(self, method: str, path: str, body: object = None) -> Any:
        """Call Keystone's API as the administrator."""
        reply = self._session.request(f"{URL}/{path}", method, json=body)
        return reply.json() if reply.content else None

    def headers(self) -> dict[str, str]:
        """The administrator's token. Without Keystone, a request needs none."""
        return dict(self._session.get_auth_headers() or {}) if self.service.running else {}

    def for_neutron(self) -> Config:
        if not self.service.running:
            return {}
        return {
            "DEFAULT": {"auth_strategy": "keystone"},
            "keystone_authtoken": {"auth_type": "password", "service_type": "network", **ADMINISTRATOR},
        }

    def start(self) -> None:
        """Start it on a new database, with Neutron in its catalog. Neutron uses it from its next start."""
        directory = self._machine.directory / "etc" / "keystone"
        directory.mkdir()
        keys = ("fernet_tokens", "fernet_receipts", "credential")
        settings: Config = {
            "database": {"connection": f"{config.DATABASE_URL.rpartition('/')[0]}/keystone"},
            "identity": {"password_hash_rounds": 4},
            "token": {"expiration": 86400},
            "cache": {"enabled": True, "backend": "dogpile.cache.memory"},
            **{name: {"key_repository": directory / name} for name in keys},
        }
        path = config.write(directory / "keystone.conf", settings)
        manage = functools.partial(self._machine.run, VENV / "bin/keystone-manage", "--config-file", path)
        self._sql("create database keystone")
        manage("db_sync")
        manage("fernet_setup", "--keystone-user=root", "--keystone-group=root")
        manage(
            "bootstrap",
            f"--bootstrap-password={ADMINISTRATOR['password']}",
            f"--bootstrap-public-url={URL}",
            f"--bootstrap-internal-url={URL}",
            f"--bootstrap-region-id={REGION}",
        )
        self.service.start(
            [VENV / "bin/python", "-P", "-c", _SERVE], {"OS_KEYSTONE_CONFIG_DIR": str(directory)}
        )
        wait_for(lambda: self.service.check() and self._machine.listens(PORT), "Keystone")
        self._register_neutron()

    def _register_neutron(self) -> None:
        service = self.request("POST", "services", {"service": {"name": "neutron", "type": "network"}})
        endpoint = {"interface": "public", "url": config.API_URL, "region_id": REGION}
        self.request("POST", "endpoints", {"endpoint": {"service_id": service["service"]["id"], **endpoint}})
        # Setting binding:profile takes this role.
        (role,) = self.request("GET", "roles?name=service")["roles"]
        project, user = self._session.get_project_id(), self._session.get_user_id()
        self.request("PUT", f"projects/{project}/users/{user}/roles/{role['id']}")
        self._session.invalidate()
