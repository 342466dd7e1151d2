"""The `Groups` sampler at a pod's sizes."""

import collections
import cProfile
import math
import tracemalloc

import numpy as np
import pytest

from cdfsl_jax.data.sampling import Groups


def test_every_subset_of_a_group_is_equally_likely():
    labels = np.array([7, 3, 7, 7, 3, 7, 9, 7])
    draw = Groups("unlabelled", 6, 3).bind(labels, (0,))
    batches = [draw(step) for step in range(2000)]
    assert all(len(set(rows)) == 6 for rows in batches)
    subsets = collections.Counter(frozenset(rows[labels[rows] == 7]) for rows in batches)
    assert len(subsets) == math.comb(5, 3)
    assert list(subsets.values()) == pytest.approx([200] * 10, abs=50)


def test_the_last_group_is_cut_to_the_batch_without_favouring_its_first_images():
    draw = Groups("unlabelled", 1, 4).bind(np.zeros(5, int), (0,))
    assert np.bincount([draw(step)[0] for step in range(1000)]) == pytest.approx([200] * 5, abs=50)


def test_a_draw_makes_no_call_for_each_group_and_no_array_of_all_groups():
    labels = np.random.default_rng(0).permutation(np.arange(1_200_000) % 500_000)
    draw, profile = Groups("unlabelled", 4096, 4).bind(labels, (0,)), cProfile.Profile()
    tracemalloc.start()
    rows = profile.runcall(draw, 3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(rows)) == 4096 and (rows == draw(3)).all()
    assert sum(entry.callcount for entry in profile.getstats()) < 1000
    assert peak < 200 * 4096
