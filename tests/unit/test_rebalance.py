"""The balance is the best that the routers' members allow."""

import collections
import itertools
import random

import testtools

from l3agent.cli.rebalance import even_out


def loads(hosts):
    return sorted(collections.Counter(hosts).values(), reverse=True)


class BalanceTest(testtools.TestCase):
    def test_against_all_assignments(self):
        for seed in range(300):
            chance, hosts = random.Random(seed), "abcde"
            members = {
                str(n): chance.sample(hosts, chance.randint(1, 3)) for n in range(chance.randint(0, 7))
            }
            active = {router: own[0] for router, own in members.items()}
            moves = even_out(active, members)
            best = min(map(loads, itertools.product(*members.values())))
            self.assertEqual(best, loads((active | moves).values()), seed)
            self.assertTrue(all(host in members[router][1:] for router, host in moves.items()), seed)
            self.assertEqual({}, even_out(active | moves, members), seed)

    def test_only_the_surplus_moves(self):
        active = {str(number): "a" for number in range(3000)}
        moves = even_out(active, dict.fromkeys(active, "abc"))
        self.assertEqual([1000, 1000], loads(moves.values()))
