import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flax_clm.ops.dropout import dropout


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_masks_have_the_rate_and_are_independent(rate):
    keys = jax.random.split(jax.random.PRNGKey(0), 12)
    results = np.array([dropout(jnp.ones((512, 512)), rate, key) for key in keys])
    np.testing.assert_allclose(np.unique(results), [0, 1 / (1 - rate)], rtol=1e-6)

    # Standardised, so that the mean of n of them, or of n products, has deviation 1 / sqrt(n).
    masks = ((results == 0) - rate) / np.sqrt(rate * (1 - rate))
    five_sigma = 5 / 512
    for mask in masks:
        assert abs(mask.mean()) < five_sigma
        for lag in (1, 2, 3, 64, 512, 4096):
            assert abs((mask * np.roll(mask, lag)).mean()) < five_sigma
        assert 0.7 < 512 * mask.mean(axis=0).var() < 1.3
        assert 0.7 < 512 * mask.mean(axis=1).var() < 1.3
    for first, second in itertools.combinations(masks, 2):
        assert abs((first * second).mean()) < five_sigma
