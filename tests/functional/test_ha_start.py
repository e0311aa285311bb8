"""keepalived starts whatever other keepaliveds do."""

import fcntl
import os
from pathlib import Path

from lab.probes import tcp_source
from tests.functional.support.cloud import FAR
from tests.functional.support.ha import HaTestCase


class StartTest(HaTestCase):
    def test_it_starts_while_another_has_the_hosts_bfd_pid_file(self):
        """As one that is starting has for a moment, and one that speaks BFD for good."""
        path = Path("/run/bfd.pid")
        self.addCleanup(path.unlink, missing_ok=True)
        with path.open("w") as file:
            fcntl.lockf(file, fcntl.LOCK_EX)
            print(os.getpid(), file=file, flush=True)
            self.build()
        self.assertEqual(self.router.gateway.ipv4, tcp_source(self.vm, self.outside, FAR[4], timeout=10))
