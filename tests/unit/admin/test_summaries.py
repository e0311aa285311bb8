"""What `status --cloud` gets of a large host."""

import json

import testtools

from l3agent.admin import summaries
from l3agent.admin.status import ComponentStatus


class SummaryTest(testtools.TestCase):
    def test_it_counts_everything_and_its_size_does_not_follow_the_host(self):
        def summary(count):
            left_out = [{"kind": "route", "id": "r", "reason": "x" * count}] * count
            services = [{"status": "ACTIVE"}] * count + [{"status": "DOWN"}]
            rows = [
                ComponentStatus(
                    f"{n:04}",
                    "n",
                    "legacy",
                    "q",
                    "programmed",
                    "active",
                    left_out=left_out,
                    services=services,
                )
                for n in range(count)
            ]
            rows += [ComponentStatus("well", "n", "legacy", "q", "programmed", "standby")]
            rows += [ComponentStatus("last", "n", "legacy", "q", "failed", error="x" * count)]
            return summaries.of_status({"host": "net1"}, list(map(vars, rows)))

        large = summary(1000)
        self.assertEqual(
            [1002, 1000, 1, 1001], [large[key] for key in ("routers", "active", "standby", "unhealthy")]
        )
        failed, other, *_ = large["components"]
        self.assertEqual(("last", [{"status": "DOWN"}]), (failed["router_id"], other["services"]))
        self.assertEqual(len(json.dumps(summary(400)["components"])), len(json.dumps(large["components"])))
        self.assertLess(len(json.dumps(large)), 50_000)
