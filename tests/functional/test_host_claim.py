"""The claim of a dataplane that is being torn down does not keep the next one out."""

import subprocess
import sys
import threading

from l3agent.dataplane import requirements
from l3agent.errors import DataplaneError
from lab.waiting import wait_for
from tests.functional.support.cloud import CloudTestCase

# After a line of input, only a second thread lives on. From outside, that is a process which is exiting.
HOLDER = """
import ctypes, signal, threading
from l3agent.dataplane import requirements
held = requirements.claim()
threading.Thread(target=signal.pause).start()
print(flush=True)
input()
ctypes.CDLL(None).pthread_exit(0)
"""


class ClaimTest(CloudTestCase):
    def test_it_waits_only_for_a_holder_that_is_exiting(self):
        host, pipe = self.cloud.host(), subprocess.PIPE
        self.patch(requirements, "_TIMEOUT", 0)
        holder = self.cloud.exit_stack.enter_context(
            host.call(subprocess.Popen, [sys.executable, "-c", HOLDER], stdin=pipe, stdout=pipe, bufsize=0)
        )
        self.addCleanup(holder.kill)
        holder.stdout.readline()
        self.assertRaises(DataplaneError, host.call, requirements.claim)
        holder.stdin.write(b"\n")
        wait_for(lambda: requirements._is_exiting(holder.pid), "the holder to begin its exit", 20)
        threading.Timer(0.3, holder.kill).start()
        with host.call(requirements.claim) as held:
            self.assertEqual(b"\0l3agent-dataplane", held.getsockname())
