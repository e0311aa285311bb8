"""Usage: failures.py SUBUNIT_FILE

Print how many tests passed and how many did not. Name the latter on standard error, each with the end of its
traceback. A test that was skipped proves nothing, and counts as failed.
"""

import collections
import functools
import sys

import subunit
import testtools
from testtools.testresult.real import TestDict

TRACEBACK_LINES = 7
LINE_LENGTH = 500

counts: collections.Counter[bool] = collections.Counter()
tell = functools.partial(print, file=sys.stderr)


def report(test: TestDict) -> None:
    if test["status"] == "exists":
        return
    counts[passed := test["status"] == "success"] += 1
    if passed:
        return
    tell(f"\n{test['id']}: {test['status']}")
    if detail := test["details"].get("traceback") or test["details"].get("reason"):
        text = b"".join(detail.iter_bytes()).decode(errors="replace")
        lines = [line for line in text.splitlines() if line.strip(" ^~")]
        # The helpers that wait are the same in every traceback; the test's own lines tell them apart.
        own = [line for line in lines[:-TRACEBACK_LINES] if 'File "' in line and "/tests/" in line]
        for line in (*own, *lines[-TRACEBACK_LINES:]):
            tell(f"  {line[:LINE_LENGTH]}")


if __name__ == "__main__":
    tests = testtools.StreamToDict(report)
    tests.startTestRun()
    with open(sys.argv[1], "rb") as stream:
        subunit.ByteStreamToStreamResult(stream, non_subunit_name="stdout").run(tests)
    tests.stopTestRun()
    print(counts[True], counts[False])
