"""The least that building routers can cost: what l3agent would want is worked out before the clock starts."""

import subprocess
import sys

from oslo_config import cfg

from l3agent import loading
from l3agent.agent import offline
from l3agent.config.settings import host_settings
from l3agent.privsep import context
from l3agent.state.dataplane import Survey
from l3agent.state.namespace import Job, Outcome
from tools.benchmark.rig import Rig


class _Recorder:
    """A dataplane that only notes its jobs."""

    def __init__(self) -> None:
        self.jobs: list[Job] = []

    def survey(self) -> Survey:
        return Survey((), False, {})

    def reconcile(self, jobs: list[Job], *_: object) -> list[Outcome]:
        self.jobs += jobs
        return [Outcome(job.name) for job in jobs]


def build(rig: Rig, count: int) -> float:
    """Seconds that `blind_writer` takes for so many more routers."""
    rig.script.add_routers(count)
    conf, recorder = loading.load(list(map(str, rig.host.config_flags)), cfg.ConfigOpts()), _Recorder()
    listed = [{"id": router.id} for router in rig.script.routers]
    offline.converge(rig.script, listed, host_settings(conf), conf, recorder, prune=False, dry_run=True)
    present = rig.host.namespaces()
    new = sorted(
        (job for job in recorder.jobs if job.name not in present), key=lambda job: not job.name.is_fip
    )
    command = rig.host.command(sys.executable, "-m", "tools.benchmark.blind_writer", conf.ovs_use_veth)
    return float(
        subprocess.run(command, input=context.encode(new), stdout=subprocess.PIPE, check=True).stdout
    )
