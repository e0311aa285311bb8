"""The results file. Scenarios can run one by one: each replaces its own rows."""

import functools
import json
import os
import platform
import re
from importlib import metadata
from pathlib import Path
from typing import Any

from lab.namespaces import run
from lab.waiting import LabError

FORMAT = 1


@functools.cache
def _machine() -> str:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE") / 2**30
    return (
        f"{os.cpu_count()} cores ({processor[1] if processor else platform.machine()}), {memory:.0f} GiB, "
        f"Linux {platform.release().partition('-')[0]}, Python {platform.python_version()}, "
        f"Open vSwitch {run('ovs-vswitchd', '--version').split()[3]}, Neutron {metadata.version('neutron')}"
    )


class Results:
    """`rows[name][agent]` has the `samples`, and the `size` at which they were taken."""

    def __init__(self, path: Path) -> None:
        self.path = path
        saved = json.loads(path.read_text()) if path.exists() else {"format": FORMAT, "rows": {}}
        if saved.get("format") != FORMAT:
            raise LabError(f"{path} is not a results file of format {FORMAT}: choose another --results")
        self.machine: str = saved.get("machine", "")
        self.rows: dict[str, dict[str, dict[str, Any]]] = saved["rows"]

    def record(self, name: str, agent: str, size: int, samples: list[float]) -> None:
        samples = [float(f"{sample:.4g}") for sample in samples]
        print(f"  {name}, {agent}, size {size}: {' '.join(f'{sample:g}' for sample in samples)}", flush=True)
        self.rows.setdefault(name, {})[agent] = {"size": size, "samples": samples}
        self.machine = _machine()
        rows = ",\n".join(f"  {json.dumps(key)}: {json.dumps(row)}" for key, row in sorted(self.rows.items()))
        self.path.write_text(
            f'{{"format": {FORMAT}, "machine": {json.dumps(self.machine)}, "rows": {{\n{rows}\n}}}}\n'
        )
