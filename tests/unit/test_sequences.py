import random

import testtools

from l3agent.model import sequences


class SequencesTest(testtools.TestCase):
    def test_the_difference_is_that_of_the_sets(self):
        chance = random.Random(0)
        for _ in range(2000):
            old = tuple(chance.sample(range(12), chance.randrange(8)))
            new = [item for item in old if chance.random() < 0.9]
            for item in chance.sample(range(12, 20), chance.randrange(3)):
                new.insert(chance.randint(0, len(new)), item)
            if chance.random() < 0.2:
                chance.shuffle(new)
            gone, added = sequences.gone_and_new(old, tuple(new))
            self.assertEqual(
                (sorted({*old} - {*new}), sorted({*new} - {*old})), (sorted(gone), sorted(added))
            )
