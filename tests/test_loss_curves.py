"""The quick paths learn as float32 does, over 300 steps of real text. On a GPU, the kernels are the real ones."""

import functools
from pydoc_data.topics import topics

import jax
import numpy as np
import optax
import pytest

from flax_clm.distributed.hardware import hardware_named
from flax_clm.distributed.sharding import local_hardware
from flax_clm.steps import train_step
from flax_clm.train_state import TrainState
from tests.helpers import tiny_model

pytestmark = pytest.mark.slow

STEPS = 300


def curve(decoder, params):
    """The mean loss of every 30 steps, on the bytes of the prose that comes with Python."""
    text = np.frombuffer("\n".join(topics.values()).encode("ascii", "ignore"), np.uint8).astype(np.int32)
    batches = np.random.default_rng(0).permutation(text[: STEPS * 128].reshape(STEPS, 1, 128))
    # Without clipping and a warm-up, float32 itself strays by 0.16 after a change of 0.1% in the first weights.
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(optax.warmup_constant_schedule(0, 5e-4, 30)))
    state = TrainState.create(decoder=decoder, params=params, tx=tx, dropout_rng=jax.random.key(0))
    state = state.replace(loss_scale=state.loss_scale and state.loss_scale.replace(scale=np.float32(1024)))
    step, losses = jax.jit(functools.partial(train_step, axis_name=None)), []
    for ids in batches:
        state, metrics = step(state, {"input_ids": ids})
        losses.append(float(metrics["loss"]))
    return np.reshape(losses, (-1, 30)).mean(axis=1)


@pytest.mark.parametrize(("dtype", "layers", "in_triton"), [("bfloat16", 6, False), ("float16", 1, True)])
def test_the_losses_follow_those_of_float32(request, monkeypatch, dtype, layers, in_triton):
    sizes = {"vocab_size": 128, "max_position_embeddings": 128, "hidden_size": 64, "num_attention_heads": 1}
    model = tiny_model("gpt2", num_hidden_layers=layers, attn_pdrop=0.1, resid_pdrop=0.1, **sizes)
    quick = model.decoder.clone(dtype=np.dtype(dtype))
    if in_triton and local_hardware().platform != "gpu":
        request.getfixturevalue("interpreted_triton")
        monkeypatch.setattr("flax_clm.ops.gpu.softmax._WARPS", 1)
        monkeypatch.setattr("flax_clm.ops.gpu.norm._TILE", 8192)
        quick = quick.clone(hardware=hardware_named("h100"))
    got, wanted = curve(quick, model.params), curve(model.decoder, model.params)
    print(f"{dtype}: from {wanted[0]:.3f} to {wanted[-1]:.3f}, within {abs(got - wanted).max():.4f}")
    assert wanted[-1] < wanted[0] - 0.5
    np.testing.assert_allclose(got, wanted, atol=0.02)
