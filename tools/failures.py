"""Name the tests of a subunit stream that failed or were skipped, each with the end of its traceback."""

import sys

import subunit
import testtools
from testtools.testresult.real import TestDict

TRACEBACK_LINES = 7
LINE_LENGTH = 500


def report(test: TestDict) -> None:
    if test["status"] in ("success", "exists"):
        return
    print(f"\n{test['id']}: {test['status']}")
    if detail := test["details"].get("traceback") or test["details"].get("reason"):
        text = b"".join(detail.iter_bytes()).decode(errors="replace")
        lines = [line for line in text.splitlines() if line.strip(" ^~")]
        # The helpers that wait are the same in every traceback; the test's own lines tell them apart.
        own = [line for line in lines[:-TRACEBACK_LINES] if 'File "' in line and "/tests/" in line]
        for line in (*own, *lines[-TRACEBACK_LINES:]):
            print(f"  {line[:LINE_LENGTH]}")


if __name__ == "__main__":
    tests = testtools.StreamToDict(report)
    tests.startTestRun()
    subunit.ByteStreamToStreamResult(sys.stdin.buffer, non_subunit_name="stdout").run(tests)
    tests.stopTestRun()
