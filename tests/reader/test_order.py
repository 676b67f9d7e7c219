import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from featpack.reader.order import EpochOrder, Share, permute


@given(st.integers(1, 5000), st.integers(0, 2**62))
def test_permute_is_a_permutation(size, key):
    assert np.array_equal(np.sort(permute(np.arange(size), size, key)), np.arange(size))


def test_each_row_is_as_likely_in_each_place():
    places = permute(np.tile(np.arange(10), 20_000), 10, np.repeat(np.arange(20_000), 10))
    counts = np.bincount(places + 10 * np.tile(np.arange(10), 20_000))
    assert ((counts - 2000) ** 2 / 2000).sum() < 150  # Chi-squared with 81 degrees of freedom.


def test_a_saved_state_still_means_the_same_order():
    sizes, shares = np.array([7, 3]), [Share(0, 10)]
    assert EpochOrder(sizes, shares, 0, True, 1, 2).rows(np.arange(10)).tolist() == [3, 9, 0, 4, 1, 8, 7, 6, 2, 5]
    shares = [Share.of(100_000, rank, 2, "pad") for rank in range(2)]
    streamed = EpochOrder(np.full(100, 1000), shares, 1, True, 1, 2, 2048)
    assert streamed.rows(np.arange(0, 50_000, 10_000)).tolist() == [45439, 96338, 92808, 74125, 80992]


@given(
    st.lists(st.integers(0, 40), min_size=1, max_size=60).filter(any),
    st.integers(1, 7),
    st.sampled_from(["pad", "drop", "exact"]),
    st.none() | st.integers(1, 60) | st.integers(512, 900),
    st.booleans(),
)
def test_the_ranks_cover_the_table_as_their_rule_says(sizes, ranks, remainder, window, shuffle):
    total = sum(sizes)
    shares = [Share.of(total, rank, ranks, remainder) for rank in range(ranks)]
    orders = [EpochOrder(np.array(sizes), shares, rank, shuffle, 3, 1, window) for rank in range(ranks)]
    parts = [order.rows(np.arange(order.share.rows)) for order in orders]
    counts = np.bincount(np.concatenate(parts), minlength=total)
    assert len(counts) == total
    if remainder == "exact":
        assert (counts == 1).all()
    else:
        assert len({len(part) for part in parts}) == 1 and abs(counts.sum() - total) < ranks
        assert counts.min() >= 1 if remainder == "pad" else counts.max() <= 1


def test_a_streamed_window_draws_on_many_shards_but_not_all():
    order = EpochOrder(np.full(200, 1000), [Share(0, 200_000)], 0, True, 0, 0, window=8000)
    for first in 0, 96_000:
        assert 28 <= len(np.unique(order.rows(first + np.arange(512)) // 1000)) <= 41


@given(st.lists(st.integers(0, 40), min_size=1, max_size=200).filter(any), st.integers(1, 5), st.integers(1, 60))
def test_a_rank_needs_each_shard_for_one_stretch_of_its_windows(sizes, ranks, window):
    shares = [Share.of(sum(sizes), rank, ranks, "exact") for rank in range(ranks)]
    for rank, share in enumerate(shares):
        order, left, last = EpochOrder(np.array(sizes), shares, rank, True, 3, 1, window), set(), set()
        for first in range(0, share.rows, window):
            group, rows = set(order.group(first)), order.rows(np.arange(first, min(first + window, share.rows)))
            assert set(np.searchsorted(np.cumsum(sizes), rows, "right")) <= group and not group & left
            left, last = left | last - group, group
