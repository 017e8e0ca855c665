"""The GPU's Triton kernels beside their plain forms, in Triton's interpreter."""

import functools

import jax
import numpy as np
import optax
import pytest

from flax_clm.distributed.hardware import hardware_named
from flax_clm.ops.attention import AttentionSpec, attention
from flax_clm.ops.gpu import attention as attention_kernels
from flax_clm.ops.gpu import norm, softmax
from flax_clm.ops.loss import IGNORED, Head, fused_loss, plain_loss
from flax_clm.ops.norm import Residual, add_and_norm
from flax_clm.steps import train_step
from flax_clm.train_state import TrainState
from tests.helpers import random_ids, tiny_model

pytestmark = pytest.mark.usefixtures("interpreted_triton")

H100 = hardware_named("h100")


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def assert_same_function(first, second, *inputs):
    @functools.partial(jax.jit, static_argnums=0)
    def value_and_gradients(form, *inputs):
        value, pull_back = jax.vjp(form, *inputs)
        leaves, structure = jax.tree.flatten(value)
        cotangents = [normal(*leaf.shape, seed=9 + number) for number, leaf in enumerate(leaves)]
        return jax.tree.leaves((value, pull_back(jax.tree.unflatten(structure, cotangents))))

    for got, wanted in zip(value_and_gradients(first, *inputs), value_and_gradients(second, *inputs), strict=True):
        np.testing.assert_allclose(got, wanted, atol=2e-5 * np.abs(wanted).max(), equal_nan=False)


def packed_positions(rng, rows, length):
    lengths = rng.choice([1, 2, 17, 64, 150], rows * length)
    starts_again = np.concatenate([np.arange(size) for size in lengths])[: rows * length].reshape(rows, length)
    return np.minimum(starts_again, np.arange(length))


@pytest.mark.parametrize(
    ("gpu", "length", "head_dim", "group", "is_packed", "options"),
    [
        ("h100", 256, 32, 1, False, {}),
        ("h100", 201, 20, 2, True, {"window": 70, "softcap": 2.0, "alibi": True, "dropout": 0.2}),
        ("h100", 300, 80, 1, True, {}),
        ("h100", 130, 256, 1, False, {"window": 33, "softcap": 3.0}),
        ("l4", 129, 64, 2, False, {"dropout": 0.1, "window": 64}),
        ("l4", 140, 128, 1, True, {"alibi": True}),
        ("l4", 1, 256, 2, False, {"window": 1}),
    ],
)
def test_attention_equals_the_plain_form(gpu, length, head_dim, group, is_packed, options):
    rng, spec = np.random.default_rng(length), AttentionSpec(2 * head_dim**-0.5, **options)
    kv_heads = 2 if head_dim < 64 else 1
    positions = packed_positions(rng, 2, length) if is_packed else None
    keys = rng.integers(2**32, size=(2, kv_heads * group, 2), dtype=np.uint32) if spec.dropout else None

    def form(kernel, joined):
        q, k, v = jax.numpy.split(joined, [kv_heads * group, kv_heads * (group + 1)], axis=2)
        return attention(q, k, v, positions, keys, spec=spec, kernel=kernel, hardware=hardware_named(gpu))

    joined = normal(2, length, kv_heads * (group + 2), head_dim)
    assert_same_function(functools.partial(form, "triton"), functools.partial(form, "plain"), joined)


@pytest.mark.parametrize(("window", "example", "tiles"), [(None, 512, 36), (64, 512, 15), (None, 128, 12)])
def test_attention_skips_the_tiles_that_no_query_sees(monkeypatch, window, example, tiles):
    """The forward pass has tiles of 64 by 64, so 512 tokens have 36 on or below the diagonal."""
    computed, scores = [], attention_kernels._scores
    monkeypatch.setattr(attention_kernels, "_scores", lambda *given: computed.append(1) or scores(*given))
    x, positions = normal(1, 512, 1, 32), np.arange(512)[None] % example
    attention(x, x, x, positions, spec=AttentionSpec(1.0, window), kernel="triton", hardware=H100).block_until_ready()
    assert len(computed) == tiles


@pytest.mark.parametrize(
    ("width", "has_bias", "has_update", "has_dropout"),
    [(100, True, True, True), (64, False, False, False), (2100, False, True, False)],
)
def test_the_norm_equals_the_plain_form(monkeypatch, width, has_bias, has_update, has_dropout):
    monkeypatch.setattr(norm, "_PROGRAMS", 2)  # so that each goes through several tiles
    keys = np.random.default_rng(0).integers(2**32, size=(3, 2), dtype=np.uint32) if has_dropout else None

    def form(in_triton, x, update, scale, bias):
        return add_and_norm(Residual(x, update, keys), scale, bias, 1e-5, 0.3, H100, in_triton)

    inputs = [normal(3, 13, width) + 1, normal(3, 13, width, seed=1) if has_update else None]
    inputs += [normal(width), normal(width, seed=1) if has_bias else None]
    assert_same_function(functools.partial(form, True), functools.partial(form, False), *inputs)


def test_a_kernel_can_be_mapped_over():
    def gradient(in_triton, x):
        return jax.grad(lambda scale: add_and_norm(Residual(x), scale, None, 1e-5, 0.0, H100, in_triton)[1].sum())(
            x[0, 0]
        )

    got, wanted = (jax.vmap(functools.partial(gradient, each))(normal(2, 1, 3, 8)) for each in (True, False))
    np.testing.assert_allclose(got, wanted, atol=1e-5)


@pytest.mark.parametrize(("vocab", "softcap"), [(1203, None), (1024, 3.0), (5, None)])
def test_the_loss_equals_the_plain_form(monkeypatch, vocab, softcap):
    monkeypatch.setattr(softmax, "_WARPS", 1)  # so that a row has several blocks
    targets = np.array([0, IGNORED, vocab - 1, vocab // 2, 3])

    def form(loss, hidden, weight, bias, row_changes, weights):
        head = Head(weight, bias, row_changes, np.array([1, 3]))
        return loss(hidden, head, targets, softcap, H100, weights, 3)

    inputs = (3 * normal(5, 8), normal(vocab, 8), normal(vocab) + (0 if softcap else 200), normal(2, 8), normal(5))
    in_triton = functools.partial(fused_loss, in_triton=True)
    assert_same_function(functools.partial(form, in_triton), functools.partial(form, plain_loss), *inputs)


@pytest.mark.parametrize(
    ("variant", "options", "recomputes"),
    [("gpt2", {"attn_pdrop": 0.1, "resid_pdrop": 0.1}, False), ("gemma2", {}, True), ("gpt_neox", {}, False)],
)
def test_a_16_bit_step_in_triton_has_the_gradients_of_float32(monkeypatch, variant, options, recomputes):
    monkeypatch.setattr(softmax, "_WARPS", 1)
    model = tiny_model(variant, noise=0.05, num_attention_heads=2, **options)
    batch = {"input_ids": random_ids(2, 21), "position_ids": packed_positions(np.random.default_rng(0), 2, 21)}

    def gradients(decoder):
        state = TrainState.create(decoder=decoder, params=model.params, tx=optax.sgd(1), dropout_rng=jax.random.key(0))
        state = state.replace(loss_scale=state.loss_scale and state.loss_scale.replace(scale=np.float32(256)))
        updated, _ = jax.jit(functools.partial(train_step, axis_name=None))(state, batch)
        return optax.tree.sub(model.params, updated.params)

    in_triton = model.decoder.clone(dtype=np.dtype("float16"), hardware=H100, gradient_checkpointing=recomputes)
    assert (in_triton.attention_kernel(True, is_packed=True)[0], in_triton.triton_kernels) == (
        "triton",
        {"norm", "softmax"},
    )
    got, wanted = gradients(in_triton), gradients(model.decoder)
    assert optax.tree.norm(optax.tree.sub(got, wanted)) < 0.005 * optax.tree.norm(wanted)
