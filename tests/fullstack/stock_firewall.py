"""Has neutron-fwaas's own driver load the groups on stdin into the namespace that this runs in."""

import json
import subprocess
import sys
from unittest import mock

# The driver names its chains after the program.
sys.argv[0] = "neutron-l3-agent"

from neutron.agent.linux import iptables_manager  # noqa: E402
from neutron_fwaas.services.firewall.service_drivers.agents.drivers import conntrack_base  # noqa: E402
from neutron_fwaas.services.firewall.service_drivers.agents.drivers.linux import iptables_fwaas_v2  # noqa: E402


def execute(command, process_input=None, **_):
    return subprocess.run(command, input=process_input, stdout=subprocess.PIPE, text=True, check=True).stdout


def main():
    with (
        mock.patch.object(conntrack_base, "load_and_init_conntrack_driver"),
        mock.patch.object(iptables_manager.linux_utils, "execute", execute),
    ):
        manager = iptables_manager.IptablesManager(use_ipv6=True, external_lock=False)
        router = type("Router", (), {"router": {}, "iptables_manager": manager})()
        driver = iptables_fwaas_v2.IptablesFwaasDriver()
        for line in sys.stdin:
            for table in (manager.ipv4, manager.ipv6):
                table["filter"].empty_chain("FORWARD")
            for group in json.loads(line):
                driver.create_firewall_group("legacy", [(router, group["ports"])], group)
            print("loaded", flush=True)


if __name__ == "__main__":
    main()
