"""The running merge behind `top_activations`, against one sort of everything."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from penzai import pz

from penzai_jit.lm._sites import leaders

NUMBERS = [-np.inf, -2.0, -0.0, 0.0, 1.0, np.inf]


def by_sorting(values_of_texts, count):
    """Values, texts and positions, from an array for each text with "seq" last."""
    values = np.concatenate(values_of_texts, axis=-1).astype(np.float32)
    lengths = [x.shape[-1] for x in values_of_texts]
    texts = np.repeat(np.arange(len(lengths)), lengths)
    positions = np.concatenate([np.arange(n) for n in lengths])
    order = np.argsort(-values, axis=-1, kind="stable")[..., :count]
    return np.take_along_axis(values, order, -1), texts[order], positions[order]


@given(
    lengths=st.lists(st.integers(1, 20), min_size=1, max_size=7),
    numbers=st.lists(st.sampled_from(NUMBERS), min_size=1, max_size=4),
    count=st.sampled_from([3, 50]),
    seed=st.integers(0, 99),
)
def test_groups_in_any_order_give_the_same_leaders(lengths, numbers, count, seed):
    random = np.random.default_rng(seed)
    values = [random.choice(numbers, (5, n)).astype(np.float32) for n in lengths]
    ids = [random.integers(0, 99, n).tolist() for n in lengths]
    ranking = leaders.Leaders("site", {"neurons": 5}, count, np.dtype(np.float32))
    order = random.permutation(len(lengths)).tolist()
    for start in range(0, len(order), 2):
        rows = {index: ids[index] for index in order[start : start + 2]}
        data = random.choice([np.inf, np.nan], (2, 5, 20)).astype(np.float32)
        for row, index in enumerate(rows):
            data[row, :, : lengths[index]] = values[index]
        ranking.add(rows, pz.nx.wrap(data, "batch", "neurons", "seq"))
    ranked = ranking.ranked()
    for ours, expected in zip(ranked[:3], by_sorting(values, count), strict=True):
        np.testing.assert_array_equal(ours, expected)
    for place in np.ndindex(ranked.values.shape):
        text = ranked.text_indices[place]
        position = ranked.positions[place]
        window = slice(max(position - leaders.WINNER, 0), position + 5)
        is_token = ranked.window_ids[place] != leaders.NO_TOKEN
        assert ranked.window_ids[place][is_token].tolist() == ids[text][window]
        window_values = ranked.window_values[place][is_token]
        assert window_values.tolist() == values[text][place[0], window].tolist()
