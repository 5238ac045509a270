import random
from collections import Counter

import numpy as np
import pytest

from myelin.data.order import Interleaving, block_around, shuffled, shuffled_in_blocks


@pytest.mark.parametrize("order", [shuffled, shuffled_in_blocks])
def test_each_epoch_holds_each_sample_once_in_its_own_order(order):
    draw = random.Random(0)
    for size in [1, 2, 3, 16, 17, 1024, 1025, *(draw.randint(20, 3000) for _ in range(8))]:
        seed = draw.getrandbits(40)
        epochs = [[order(e * size + i, size, seed) for i in range(size)] for e in (0, 1, 10**9)]
        assert all(sorted(epoch) == list(range(size)) for epoch in epochs)
        other_seed = [order(i, size, seed + 1) for i in range(size)]
        assert size < 16 or len({tuple(epoch) for epoch in [*epochs, other_seed]}) == 4


def test_every_sample_is_as_likely_at_every_place():
    size, seeds = 10, 2000
    counts = Counter((i, shuffled(i, size, seed)) for seed in range(seeds) for i in range(size))
    chi_squared = sum((count - seeds / size) ** 2 for count in counts.values()) / (seeds / size)
    assert len(counts) == size**2 and chi_squared < 150  # its mean is 90, its deviation 14


def test_neighbours_in_a_batch_come_from_all_over_a_huge_corpus():
    places = np.array([shuffled(i, 10**12, 0) for i in range(4000)]) / 10**12
    assert np.histogram(places, 10, (0, 1))[0].min() > 330
    assert abs(np.corrcoef(places[1:], places[:-1])[0, 1]) < 0.06


def test_the_order_stays_the_same_from_release_to_release():
    assert [shuffled(i, 1000, 0) for i in (0, 1, 2, 1000)] == [340, 760, 129, 732]
    assert [shuffled_in_blocks(i, 10**6, 0) for i in (0, 1, 500_000)] == [357, 312, 507424]


def test_growth_changes_nothing_in_the_blocks_that_were_whole():
    draw = random.Random(1)
    for _ in range(500):
        index = draw.getrandbits(draw.randint(1, 45))
        block = block_around(index)
        assert block_around(block.start) == block_around(block.stop - 1) == block
        assert block.stop <= index + max(1024, index // 8)
        sizes = (block.stop, block.stop + 1, 100 * block.stop)
        (place,) = {shuffled_in_blocks(index, size, 3) for size in sizes}
        assert place in block


def test_a_mixture_keeps_its_shares_at_every_point_and_skips_no_sample():
    draw = random.Random(2)
    for _ in range(30):
        weights = [round(draw.uniform(0.01, 5), 3) for _ in range(draw.randint(1, 6))]
        mixture, given = Interleaving(weights), [0] * len(weights)
        for index in range(400):
            assert mixture.counts(index) == given
            source, number = mixture.locate(index)
            assert number == given[source]
            given[source] += 1
            for count, weight in zip(given, weights, strict=True):
                assert abs(count - (index + 1) * weight / sum(weights)) < len(weights)
    assert Interleaving([0.7, 0.2, 0.1]).counts(10**12) == [7 * 10**11, 2 * 10**11, 10**11]
