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
    sizes, share = np.array([7, 3]), Share(0, 10)
    assert EpochOrder(sizes, share, True, 1, 2).rows(np.arange(10)).tolist() == [3, 9, 0, 4, 1, 8, 7, 6, 2, 5]
    assert EpochOrder(sizes, share, True, 1, 2, 4).rows(np.arange(10)).tolist() == [5, 0, 3, 8, 7, 4, 2, 1, 9, 6]


@given(
    st.lists(st.integers(1, 40), min_size=1, max_size=9),
    st.integers(1, 7),
    st.sampled_from(["pad", "drop", "exact"]),
    st.none() | st.integers(1, 60),
    st.booleans(),
)
def test_the_ranks_cover_the_table_as_their_rule_says(sizes, ranks, remainder, window, shuffle):
    total = sum(sizes)
    shares = [Share.of(total, rank, ranks, remainder) for rank in range(ranks)]
    parts = [EpochOrder(np.array(sizes), share, shuffle, 3, 1, window).rows(np.arange(share.rows)) for share in shares]
    counts = np.bincount(np.concatenate(parts), minlength=total)
    assert len(counts) == total
    if remainder == "exact":
        assert (counts == 1).all()
    else:
        assert len({len(part) for part in parts}) == 1 and abs(counts.sum() - total) < ranks
        assert counts.min() >= 1 if remainder == "pad" else counts.max() <= 1


def test_a_streamed_window_draws_on_many_shards_but_not_all():
    order = EpochOrder(np.full(200, 1000), Share(0, 200_000), True, 0, 0, window=8000)
    for first in 0, 96_000:
        assert 28 <= len(np.unique(order.rows(first + np.arange(512)) // 1000)) <= 33
