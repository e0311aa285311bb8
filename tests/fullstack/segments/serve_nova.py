"""Run Nova's API and scheduler in one process, on SQLite. Arguments: nova.conf and a port.

There is no conductor and no compute service. Paths under /test/ stand in for them: they build request specs
with the conductor's own code, and call the scheduler over RPC.
"""

# ruff: noqa: E402
# Nova must choose its threading backend, and register its objects, before the rest of it is imported.
from nova import monkey_patch

monkey_patch.patch(backend="threading")

import contextlib
import json
import sys
import time
import traceback
import uuid

import requests
import waitress
from nova import config, context, exception, objects, service
from nova.conf import CONF
from nova.db import migration
from oslo_log import log
from paste import deploy

config.parse_args(["nova", "--config-file", sys.argv[1]])
log.setup(CONF, "nova")
objects.register_all()

from nova.conductor.manager import ComputeTaskManager
from nova.conductor.tasks import live_migrate, migrate
from nova.network import model
from nova.scheduler import request_filter
from nova.scheduler.client import query, report

ROLES = "admin,member,reader,service"
ADMIN = context.get_admin_context()
FLAVOR = objects.Flavor(
    id=1,
    flavorid="1",
    name="tiny",
    vcpus=1,
    memory_mb=1,
    root_gb=0,
    ephemeral_gb=0,
    swap=0,
    extra_specs={},
    is_public=True,
    disabled=False,
)


def create_cells():
    migration.db_sync(database="api")
    migration.db_sync(database="main")
    cell = objects.CellMapping(
        ADMIN,
        uuid=str(uuid.uuid4()),
        name="cell1",
        transport_url="fake:/",
        database_connection=CONF.database.connection,
    )
    cell.create()
    return cell


CELL = create_cells()


def add_compute(host):
    """Leave what a compute service leaves when it first starts. Its node has another name, as many do."""
    record = objects.Service(ADMIN, host=host, binary="nova-compute", topic="compute", report_count=0)
    record.create()
    sizes = {"vcpus": 1000, "memory_mb": 1000, "local_gb": 1000, "free_ram_mb": 1000, "free_disk_gb": 1000}
    node = objects.ComputeNode(
        ADMIN,
        uuid=str(uuid.uuid4()),
        host=host,
        service_id=record.id,
        hypervisor_hostname=f"{host}.example.org",
        hypervisor_type="QEMU",
        hypervisor_version=1,
        cpu_info="{}",
        supported_hv_specs=[],
        host_ip="192.0.2.1",
        vcpus_used=0,
        memory_mb_used=0,
        local_gb_used=0,
        current_workload=0,
        running_vms=0,
        disk_available_least=1000,
        **sizes,
    )
    node.create()
    objects.HostMapping(ADMIN, host=host, cell_mapping=CELL).create()
    placement = report.report_client_singleton()
    placement.get_provider_tree_and_ensure_root(ADMIN, node.uuid, name=node.hypervisor_hostname)
    placement.set_inventory_for_provider(
        ADMIN, node.uuid, {"VCPU": {"total": 1000}, "MEMORY_MB": {"total": 1000}}
    )
    placement.set_traits_for_provider(ADMIN, node.uuid, ["OWNER_NOVA"])
    return node.uuid


def add_server(id, name, host):
    node = objects.ComputeNodeList.get_all_by_host(ADMIN, host)[0]
    owner = {"project_id": "project", "user_id": "user"}
    place = {"host": host, "node": node.hypervisor_hostname, "compute_id": node.id}
    instance = objects.Instance(ADMIN, uuid=id, display_name=name, flavor=FLAVOR, **owner, **place)
    instance.update({"vm_state": "active", "image_ref": ""})
    instance.info_cache = objects.InstanceInfoCache(network_info=model.NetworkInfo())
    instance.create()
    objects.InstanceMapping(ADMIN, instance_uuid=id, cell_mapping=CELL, **owner).create()


def prepare_move(kind, user, instance, spec):
    if kind == "live-migrate":
        task = live_migrate.LiveMigrationTask(
            user, instance, *[None] * 7, report.report_client_singleton(), spec
        )
        task._get_request_spec_for_select_destinations()
        return
    if kind == "migrate-or-resize":
        migrate.MigrationTask(user, instance, FLAVOR, spec, *[None] * 6)._set_requested_destination_cell({})
    else:
        assert kind == "evacuate-or-unshelve"
        ComputeTaskManager._restrict_request_spec_to_cell(user, instance, spec)
    spec.ensure_network_information(instance)


def request_spec(nics=None, move=None, server=None, cache=(), project="project", zone=None, force_host=None):
    """For a boot with `nics`, or for a `move` of `server`, whose network cache has the ports `cache`."""
    user = context.RequestContext("user", project, roles=ROLES.split(","), auth_token="token")
    spec = objects.RequestSpec.from_components(
        user,
        server or str(uuid.uuid4()),
        objects.ImageMeta(properties=objects.ImageMetaProps()),
        FLAVOR,
        None,
        objects.InstancePCIRequests(requests=[]),
        {"force_hosts": [force_host]} if force_host else {},
        None,
        zone,
    )
    spec.num_instances = 1
    if move:
        spec.is_bfv = False
        vifs = [model.VIF(id=port["id"], network=model.Network(id=port["network_id"])) for port in cache]
        instance = objects.Instance.get_by_uuid(ADMIN, server)
        instance.info_cache = objects.InstanceInfoCache(network_info=model.NetworkInfo(vifs))
        prepare_move(move, user, instance, spec)
    elif nics is not None:
        spec.requested_networks = objects.NetworkRequestList(
            objects=[objects.NetworkRequest(**n) for n in nics]
        )
    return user, spec


@contextlib.contextmanager
def scheduler_options(options):
    for name, value in options.items():
        CONF.set_override(name, value, group="scheduler")
    try:
        yield
    finally:
        for name in options:
            CONF.clear_override(name, group="scheduler")


def schedule(options=None, **request):
    """The chosen host and its alternates, which here are all other hosts that would do."""
    user, spec = request_spec(**request)
    try:
        with scheduler_options(options or {}):
            [selections] = query.SchedulerQueryClient().select_destinations(
                user, spec, [spec.instance_uuid], return_objects=True, return_alternates=True
            )
    except exception.NoValidHost as error:
        return {"refusal": str(error).partition("\nTraceback")[0]}
    report.report_client_singleton().delete_allocation_for_instance(user, spec.instance_uuid, force=True)
    return {"hosts": sorted(selection.service_host for selection in selections)}


def run_pre_filter(stock=False, cold=False, **request):
    """Run only the routed-network pre-filter, ours or Nova's, and say what that took."""
    ours = next(each for each in request_filter.ALL_REQUEST_FILTERS if "l3agent" in type(each).__module__)
    if cold:
        ours = type(ours)()
    user, spec = request_spec(**request)
    calls = []
    send = requests.Session.send

    def counted(session, prepared, **options):
        calls.append(prepared.path_url.partition("?")[0])
        return send(session, prepared, **options)

    requests.Session.send = counted
    try:
        started = time.perf_counter()
        (request_filter.routed_networks_filter if stock else ours)(user, spec)
        seconds = time.perf_counter() - started
    finally:
        requests.Session.send = send
    terms = spec.requested_destination.aggregates if spec.requested_destination else []
    return {"seconds": seconds, "calls": calls, "member_of": [term.split(",") for term in terms or ()]}


ACTIONS = {each.__name__: each for each in (add_compute, add_server, schedule, run_pre_filter)}


def no_keystone(global_config, **local_config):
    """A paste filter in the place of Keystone's."""

    def wrap(application):
        def as_administrator(environ, start_response):
            environ.update(
                HTTP_X_USER_ID="user",
                HTTP_X_PROJECT_ID="project",
                HTTP_X_ROLES=ROLES,
                HTTP_X_AUTH_TOKEN="token",
            )
            return application(environ, start_response)

        return as_administrator

    return wrap


def application(environ, start_response):
    if not environ["PATH_INFO"].startswith("/test/"):
        return API(environ, start_response)
    try:
        result = ACTIONS[environ["PATH_INFO"].removeprefix("/test/")](**json.load(environ["wsgi.input"]))
    except Exception:
        start_response("500 Failed", [])
        return [traceback.format_exc().encode()]
    start_response("200 OK", [("Content-Type", "application/json")])
    return [json.dumps(result).encode()]


with (
    open(f"{sys.prefix}/etc/nova/api-paste.ini") as stock,
    open(f"{CONF.state_path}/paste.ini", "w") as paste,
):
    paste.write(stock.read().replace("keystonemiddleware.auth_token:filter_factory", "__main__:no_keystone"))
API = deploy.loadapp(f"config:{paste.name}", name="osapi_compute")
service.Service.create(binary="nova-scheduler", topic="scheduler", periodic_enable=False).start()
waitress.serve(application, host="127.0.0.1", port=int(sys.argv[2]), threads=1)
