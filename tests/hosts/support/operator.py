"""What an operator does on a node, and a stand-in for the stock agent that is found there."""

import json
import sys

from tests.hosts.support.node import VENV

LINK = "/usr/local/bin/neutron-l3-agent"

# The titles are those of Neutron's entry point, and of oslo.service's threading backend.
_STOCK = f"""#!{sys.executable}
import os, signal, sys, setproctitle
if os.environ.get("FORKED"):
    worker = not os.fork()
    role = "ServiceWrapper worker(0)" if worker else f"master process [{{' '.join(sys.argv)}}]"
    setproctitle.setproctitle(f"neutron-l3-agent: {{role}}")
    if worker:
        import ctypes
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)
else:
    setproctitle.setproctitle(f"neutron-l3-agent ({{setproctitle.getproctitle()}})")
print("started", flush=True)
signal.pause()
"""


def start_stock(node, *flags, forked=False, user="neutron", **keywords):
    """A process that only looks like the stock agent."""
    node.path(LINK).unlink(missing_ok=True)
    node.write(LINK, _STOCK, 0o755)
    stock = node.spawn(LINK, *flags, user=user, environment={"FORKED": "1" * forked}, **keywords)
    stock.wait_for(lambda: stock.output().count("started") == 1 + forked, "the stock agent's title")
    return stock


def link(node):
    """Make `neutron-l3-agent` ours."""
    node.path(LINK).unlink(missing_ok=True)
    node.path(LINK).symlink_to(VENV / "bin/l3agent")


def doctor(node, *flags, **keywords):
    """Its findings by level, and in those by check. It must say nothing else."""
    done = node.l3agent("doctor", "--json", *flags, **keywords)
    assert not done.stderr, done.stderr
    found = {"ok": {}, "warning": {}, "error": {}}
    for finding in json.loads(done.stdout)["findings"]:
        texts = found[finding["level"]]
        texts[finding["check"]] = f"{texts.get(finding['check'], '')}{finding['text']}\n"
        assert finding["level"] == "ok" or finding["remedy"], finding
    assert done.returncode == bool(found["error"]), done.stdout
    return found
