import jax
import numpy as np
import optax
import pytest

import flax_clm
from flax_clm import CheckpointError, ModelError, TrainingError, TrainState, restore_checkpoint, save_checkpoint
from tests.helpers import random_ids, tiny_model


def state_of(model, tx):
    return TrainState.create(decoder=model.decoder, params=model.params, tx=tx, dropout_rng=jax.random.PRNGKey(5))


@pytest.mark.parametrize(
    "tx",
    [
        optax.adamw(0.1, mu_dtype="bfloat16"),
        optax.chain(optax.clip(1.0), optax.sgd(0.1, momentum=0.9)),
        optax.adafactor(0.1, min_dim_size_to_factor=8),
        optax.masked(optax.adam(0.1), flax_clm.decay_mask_fn),
    ],
)
def test_a_loop_of_ones_own_saves_and_restores(tmp_path, tx):
    model = tiny_model("gpt2")
    stacked = jax.tree.map(lambda leaf: np.asarray(leaf)[None], state_of(model, tx))
    batch = next(iter(flax_clm.data_loader(random_ids(2, 8), 2)))
    stacked, _ = jax.pmap(flax_clm.train_step, "batch")(stacked, batch)
    save_checkpoint(tmp_path, stacked, model, rows_consumed=2)

    restored, checkpoint = restore_checkpoint(tmp_path, state_of(model, tx))
    assert (checkpoint.step, checkpoint.rows_consumed) == (1, 2)
    jax.tree.map(lambda got, wanted: np.testing.assert_array_equal(got, wanted[0], strict=True), restored, stacked)
    with pytest.raises(CheckpointError, match="holds a checkpoint already"):
        save_checkpoint(tmp_path, restored, model)


def test_another_shape_or_optimizer_is_refused(tmp_path):
    model, tx = tiny_model("gpt2"), optax.adamw(0.1)
    save_checkpoint(tmp_path, state_of(model, tx), model)
    with pytest.raises(ModelError, match=r"h\.1\..* is unexpected"):
        restore_checkpoint(tmp_path, state_of(tiny_model("gpt2", num_hidden_layers=1), tx))
    with pytest.raises(ModelError, match="has shape"):
        restore_checkpoint(tmp_path, state_of(tiny_model("gpt2", hidden_size=16), tx))
    with pytest.raises(CheckpointError, match="another optimizer"):
        restore_checkpoint(tmp_path, state_of(model, optax.sgd(0.1)))


def test_weights_that_are_not_finite_are_never_saved(tmp_path):
    model = tiny_model("gpt2")
    model.params["final_norm"]["bias"][3] = np.inf
    with pytest.raises(TrainingError, match="finite"):
        save_checkpoint(tmp_path / "checkpoint", state_of(model, optax.sgd(0.1)), model)
    assert not list(tmp_path.iterdir())
