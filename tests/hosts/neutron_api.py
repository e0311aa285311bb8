"""Prints what Neutron's API offers with the stock L3 plugin and with ours, a line of JSON for each.

Run it with the Python of any Neutron, from the checkout. It needs no database server and no broker.
"""

import json
import os
import sys
import tempfile
import warnings
from pathlib import Path

warnings.simplefilter("ignore")

import webob  # noqa: E402
from neutron.common import config as neutron_config  # noqa: E402
from neutron.db.migration.models import head  # noqa: E402
from neutron_lib.db import api as db_api  # noqa: E402

from lab import config  # noqa: E402


def describe(plugin, directory):
    overrides = {
        "DEFAULT": {"transport_url": "fake://", "state_path": directory},
        "database": {"connection": "sqlite://"},
        "oslo_concurrency": {"lock_path": directory},
        "ml2_type_vxlan": {"vni_ranges": "1:2"},
        "ml2_type_vlan": {"network_vlan_ranges": "public:1:2"},
    }
    path = config.write(Path(directory, "server.conf"), config.server(Path(sys.prefix), plugin), overrides)
    neutron_config.register_common_config_options()
    neutron_config.init(["--config-file", str(path)], default_config_files=[])
    head.get_metadata().create_all(db_api.CONTEXT_WRITER.get_engine())
    application = neutron_config.load_paste_app("neutron")

    def get(path):
        return webob.Request.blank(f"/v2.0/{path}").get_response(application)

    paths = [
        f"{resource}?{query}"
        for resource in ("ports", "routers", "floatingips")
        for query in ("nmae=x", "status=DOWN", "sort_key=id&sort_dir=desc&limit=1")
    ]
    return {
        "extensions": sorted(each["alias"] for each in get("extensions").json["extensions"]),
        "statuses": {path: get(path).status_code for path in paths},
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        # Neutron can load its plugins once per process, so each gets a fork, made after the slow imports.
        for plugin in ("router", "l3agent-router"):
            if not os.fork():
                print(json.dumps(describe(plugin, directory)), flush=True)
                os._exit(0)
            os.wait()
