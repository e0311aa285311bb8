"""Stands in for Nova behind Tempest's clients. A server is one of the lab's VMs, with an SSH server in it."""

import functools
import itertools
import os
import subprocess
import uuid
from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from tempest.lib import exceptions
from tempest.lib.common.rest_client import ResponseBody
from tempest.lib.services.compute.availability_zone_client import AvailabilityZoneClient
from tempest.lib.services.compute.hypervisor_client import HypervisorClient
from tempest.lib.services.compute.interfaces_client import InterfacesClient
from tempest.lib.services.compute.keypairs_client import KeyPairsClient
from tempest.lib.services.compute.servers_client import ServersClient

from lab.cloud import DIRECTORY_VARIABLE, Lab
from lab.namespaces import Netns
from lab.vms import Vm
from lab.waiting import wait_equal

# The tests run `killall` and write files, so a server has its own processes and places to write.
_UNSHARE = ["unshare", "--mount", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]
_INIT = """
for directory in /root /tmp /run; do mount -t tmpfs -o mode=700 vm $directory; done
hostname "$0"
echo "127.0.0.1 localhost $0" >/run/hosts
mount --bind /run/hosts /etc/hosts
mount -t sysfs vm /sys
# Tempest cannot read the name of a veth, such as eth1@if7.
cp /bin/ip /root/ip
printf '#!/bin/bash\\nset -o pipefail\\n/root/ip "$@" | sed "s/@if[0-9]*:/:/"\\n' >/root/plain-ip
chmod +x /root/plain-ip
mount --bind /root/plain-ip /bin/ip
mkdir /root/.ssh
echo "$1" >/root/.ssh/authorized_keys
dropbearkey -t ecdsa -f /run/key
dropbear -F -s -r /run/key
"""

_public_keys, _servers = {}, {}


@functools.cache
def _lab():
    return Lab(Path(os.environ[DIRECTORY_VARIABLE]))


@functools.cache
def _hosts():
    """Compute hosts take their turns first."""
    return itertools.cycle(reversed(_lab().hosts))


def _reply(**body):
    return ResponseBody({"x-openstack-request-id": f"req-{uuid.uuid4()}"}, body)


class Server:
    def __init__(self, name, project_id, public_key, nics, host):
        self.id, self.name, self.project_id = str(uuid.uuid4()), name, project_id
        self._api, self._host = _lab().api, host
        # By id. Those in `_own_ports` were made for the server, and go with it.
        self.ports, self._own_ports = {}, set()
        self._devices = (f"eth{number}" for number in itertools.count(1))
        self._vm = Vm(self._api, self._bind(nics[0]), self._host)
        self._vm.boot()
        for nic in nics[1:]:
            self.attach(nic)
        command = ["nsenter", f"--net={self._vm.path}", *_UNSHARE, "sh", "-ec", _INIT, name[:63], public_key]
        self._init = subprocess.Popen(command, cwd="/", stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        self._vm.wait_active()

    def _bind(self, nic):
        if not (port_id := nic.get("port")):
            port_id = self._api.create("ports", network_id=nic["uuid"], project_id=self.project_id)["id"]
            self._own_ports.add(port_id)
        fields = {"device_id": self.id, "device_owner": "compute:nova", "binding:host_id": self._host.name}
        self.ports[port_id] = self._api.update("ports", port_id, **fields)
        return self.ports[port_id]

    def _release(self, port_id):
        del self.ports[port_id]
        if port_id in self._own_ports:
            self._api.delete("ports", port_id)
        else:
            self._api.update("ports", port_id, device_id="", device_owner="", **{"binding:host_id": ""})

    def attach(self, nic):
        self._vm.attach(self._bind(nic), next(self._devices))

    def detach(self, port_id):
        self._vm.detach(self.ports[port_id])
        # Unbound any sooner, the port can stay ACTIVE by a late report of the OVS agent.
        wait_equal("DOWN", lambda: self._api.show("ports", port_id)["status"], "the port's status")
        self._release(port_id)

    def delete(self):
        self._init.kill()
        self._init.wait()
        for port in list(self.ports.values()):
            self._vm.detach(port)
            self._release(port["id"])
        Netns.delete(self._vm)

    def describe(self):
        addresses = {
            port["network_id"]: [
                {"addr": ip["ip_address"], "version": 6 if ":" in ip["ip_address"] else 4}
                for ip in port["fixed_ips"]
            ]
            for port in self.ports.values()
        }
        owner = {"tenant_id": self.project_id, "project_id": self.project_id}
        state = {"status": "ACTIVE", "OS-EXT-AZ:availability_zone": "nova"}
        return {"id": self.id, "name": self.name, "addresses": addresses, **state, **owner}


def _server(server_id):
    if server_id not in _servers:
        raise exceptions.NotFound(server_id)
    return _servers[server_id]


def create_keypair(client, name, **_):
    key, encodings = ec.generate_private_key(ec.SECP384R1()), serialization.Encoding
    _public_keys[name] = (
        key.public_key().public_bytes(encodings.OpenSSH, serialization.PublicFormat.OpenSSH).decode()
    )
    private = key.private_bytes(
        encodings.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    )
    return _reply(keypair={"name": name, "public_key": _public_keys[name], "private_key": private.decode()})


def delete_keypair(client, keypair_name, **_):
    if not _public_keys.pop(keypair_name, None):
        raise exceptions.NotFound(keypair_name)


def list_availability_zones(client, **_):
    up = {"active": True, "available": True}
    hosts = {host.name: {"nova-compute": up} for host in reversed(_lab().hosts)}
    return _reply(availabilityZoneInfo=[{"zoneName": "nova", "zoneState": up, "hosts": hosts}])


def list_hypervisors(client, **_):
    up = {"state": "up", "status": "enabled"}
    return _reply(hypervisors=[{"hypervisor_hostname": host.name, **up} for host in _lab().hosts])


def create_server(client, name, key_name, networks, availability_zone="", **_):
    named = availability_zone.partition(":")[2]
    host = _lab().host(named) if named else next(_hosts())
    server = Server(name, client.tenant_id, _public_keys[key_name], networks, host)
    _servers[server.id] = server
    return show_server(client, server.id)


def show_server(client, server_id):
    return _reply(server=_server(server_id).describe())


def delete_server(client, server_id):
    _server(server_id).delete()
    del _servers[server_id]


def create_interface(client, server_id, port_id):
    _server(server_id).attach({"port": port_id})
    return show_interface(client, server_id, port_id)


def show_interface(client, server_id, port_id):
    if port_id not in _server(server_id).ports:
        raise exceptions.NotFound(port_id)
    status = _lab().api.show("ports", port_id)["status"]
    return _reply(interfaceAttachment={"port_id": port_id, "port_state": status})


def delete_interface(client, server_id, port_id):
    _server(server_id).detach(port_id)
    return _reply()


def replace_clients():
    for client, methods in (
        (AvailabilityZoneClient, (list_availability_zones,)),
        (HypervisorClient, (list_hypervisors,)),
        (KeyPairsClient, (create_keypair, delete_keypair)),
        (ServersClient, (create_server, show_server, delete_server)),
        (InterfacesClient, (create_interface, show_interface, delete_interface)),
    ):
        for method in methods:
            setattr(client, method.__name__, method)
