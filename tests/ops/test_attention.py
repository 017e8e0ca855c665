import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flax_clm.distributed.hardware import CPU, hardware_named
from flax_clm.distributed.sharding import local_hardware
from flax_clm.ops.attention import AttentionSpec, attention, choose_kernel, flash, plain, tiled
from flax_clm.ops.attention.libraries import cudnn_attention, splash_attention, tpu_tiling

plain_attention = functools.partial(plain.plain_attention, hardware=local_hardware())
tiled_attention = functools.partial(tiled.tiled_attention, hardware=local_hardware())
flash_attention = functools.partial(flash.flash_attention, hardware=hardware_named("v5e-1"))


def by_formula(q, k, v, spec):
    k, v = (jnp.repeat(x, q.shape[2] // k.shape[2], axis=2) for x in (k, v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, precision="highest") * spec.scale
    if spec.softcap:
        scores = spec.softcap * jnp.tanh(scores / spec.softcap)
    ones = np.ones((q.shape[1],) * 2, bool)
    visible = np.tril(ones) & ~np.tril(ones, -(spec.window or q.shape[1]))
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(jnp.where(visible, scores, -jnp.inf)), v, precision="highest")


def assert_same_function(first, second, spec, length, head_dim=8):
    rng = np.random.default_rng(0)
    q, k, v, d_out = (rng.standard_normal((2, length, heads, head_dim), np.float32) for heads in (4, 2, 2, 4))

    @functools.partial(jax.jit, static_argnums=0)
    def value_and_gradients(form, *inputs):
        value, pull_back = jax.vjp(lambda *qkv: form(*qkv, spec), *inputs)
        return value, *pull_back(d_out)

    for got, wanted in zip(value_and_gradients(first, q, k, v), value_and_gradients(second, q, k, v), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-4)


SPECS = [AttentionSpec(0.125), AttentionSpec(0.3, window=4), AttentionSpec(0.2, window=200, softcap=2.0)]


@pytest.mark.parametrize(("spec", "length"), list(zip(SPECS, [300, 600, 1100], strict=True)))
def test_plain_matches_the_formula_across_query_blocks(spec, length):
    assert_same_function(plain_attention, by_formula, spec, length)


# Interpreted on a CPU, the libraries' kernels multiply in float32. Anywhere else they round, as they do in training.
on_a_cpu = pytest.mark.skipif(not local_hardware().is_cpu, reason="compares at float32's precision")


@on_a_cpu
@pytest.mark.parametrize(("spec", "length"), list(zip(SPECS, [256, 100, 300], strict=True)))
def test_splash_matches_plain_forward_and_backward(spec, length):
    assert_same_function(functools.partial(splash_attention, interpret=True), plain_attention, spec, length, 64)


@pytest.mark.parametrize(
    ("spec", "length"),
    [
        (AttentionSpec(0.125, dropout=0.3), 300),
        (AttentionSpec(0.125, alibi=True), 100),
        (AttentionSpec(0.2, window=130, softcap=2.0, alibi=True, dropout=0.1), 640),
    ],
)
@pytest.mark.parametrize("form", [functools.partial(flash_attention, interpret=True), tiled_attention])
def test_flash_matches_plain_and_drops_the_same_weights(form, spec, length):
    keys = jax.random.bits(jax.random.PRNGKey(0), (2, 4, 2)) if spec.dropout else None
    forms = (form, plain_attention)
    assert_same_function(*(functools.partial(form, keys=keys) for form in forms), spec, length, 64)


def test_dropout_zeroes_its_share_of_each_heads_weights_and_scales_the_rest():
    q, v = (
        np.zeros((2, 128, 2, 128), np.float32),
        np.broadcast_to(np.eye(128, dtype=np.float32)[:, None], (2, 128, 2, 128)),
    )
    keys = jax.random.bits(jax.random.PRNGKey(0), (2, 2, 2))
    weights = np.asarray(plain_attention(q, q, v, AttentionSpec(1.0, dropout=0.25), keys=keys)).swapaxes(1, 2)
    rows, columns = np.tril_indices(128)
    factors = weights.reshape(4, 128, 128)[:, rows, columns] * (rows + 1) * 0.75
    np.testing.assert_allclose(factors, factors.round(), atol=1e-5)
    np.testing.assert_allclose(factors.mean(axis=1), 0.75, atol=0.02)
    np.testing.assert_allclose(np.corrcoef(factors), np.eye(4), atol=0.04)


def test_plain_memory_grows_linearly():
    def temporary_bytes(length):
        x = jax.ShapeDtypeStruct((1, length, 4, 16), np.float32)
        gradient = jax.grad(lambda *qkv: attention(*qkv, spec=SPECS[0], kernel="plain", hardware=CPU).sum(), (0, 1, 2))
        return jax.jit(gradient).lower(x, x, x).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(16_384) < 4.5 * temporary_bytes(4096)


@on_a_cpu
@pytest.mark.parametrize("spec", SPECS[:2])
def test_the_cudnn_call_describes_the_same_function(spec):
    assert_same_function(functools.partial(cudnn_attention, implementation="xla"), plain_attention, spec, 40)


@on_a_cpu
@pytest.mark.parametrize(
    ("form", "spec", "length"),
    [
        (plain_attention, SPECS[2], 300),
        (tiled_attention, SPECS[2], 1100),
        (functools.partial(splash_attention, interpret=True), SPECS[1], 200),
        (functools.partial(flash_attention, interpret=True), SPECS[0], 300),
        (functools.partial(cudnn_attention, implementation="xla"), SPECS[1], 41),
        (functools.partial(cudnn_attention, implementation="xla"), SPECS[0], 40),
    ],
)
def test_packed_examples_attend_as_they_do_alone(form, spec, length):
    cuts = [[0, 1, length // 3, length - 7, length], [0, length - 20, length]]
    positions = np.array([np.concatenate([np.arange(size) for size in np.diff(row)]) for row in cuts])

    def one_by_one(q, k, v, spec):
        rows = [
            [by_formula(*(x[row : row + 1, a:b] for x in (q, k, v)), spec) for a, b in itertools.pairwise(cuts[row])]
            for row in range(2)
        ]
        return jnp.concatenate([jnp.concatenate(row, axis=1) for row in rows])

    assert_same_function(functools.partial(form, positions=positions), one_by_one, spec, length, 64)


@pytest.mark.parametrize(
    ("length", "tile", "padded"),
    [(100, 128, 128), (200, 256, 256), (384, 384, 384), (1024, 512, 1024), (1152, 384, 1152), (1664, 256, 1792)],
)
def test_a_tpus_tiles_are_large_and_pad_little(length, tile, padded):
    assert tpu_tiling(length) == (tile, padded)


def test_flash_keeps_a_softmax_total_for_each_query_without_a_last_axis():
    """On a TPU, a last axis of 1 takes 128 times the memory. XLA cancels a reshape that nothing holds in place."""
    q = jax.ShapeDtypeStruct((2, 256, 3, 64), np.float32)
    gradient = jax.grad(lambda *qkv: flash_attention(*qkv, SPECS[0]).sum(), (0, 1, 2))
    lines = jax.jit(gradient).trace(q, q, q).lower(lowering_platforms=("tpu",)).as_text().splitlines()
    assert any("optimization_barrier" in line and "tensor<2x3x256xf32>" in line for line in lines)


@pytest.fixture
def with_triton(monkeypatch):
    monkeypatch.setattr("flax_clm.ops.gpu.not_installed", lambda: None)


@pytest.mark.parametrize(
    ("options", "dtype", "head_dim", "hardware", "kernel", "reason"),
    [
        ({}, "float32", 64, "cpu", "tiled", "CPU"),
        ({"window": 8, "softcap": 50.0}, "bfloat16", 64, "v4-8", "splash", "TPU"),
        ({}, "bfloat16", 64, "tpu7x-8", "splash", "TPU"),
        ({"dropout": 0.1}, "bfloat16", 64, "v5e-8", "flash", "dropout"),
        ({"alibi": True}, "bfloat16", 64, "v6e-8", "flash", "ALiBi"),
        ({}, "float32", 64, "v5e-8", "flash", "would round"),
        ({}, "float16", 64, "v5e-8", "plain", "float16"),
        ({}, "bfloat16", 64, "v3-8", "plain", "v4 or newer"),
        ({"dropout": 0.1}, "bfloat16", 64, "v2-8", "plain", "v4 or newer"),
        ({"window": 8}, "bfloat16", 64, "h100", "cudnn", "GPU"),
        ({}, "bfloat16", 128, "l4", "cudnn", "GPU"),
        ({}, "bfloat16", 128, "b200", "cudnn", "GPU"),
        ({}, "float16", 256, "h100", "cudnn", "GPU"),
        ({}, "bfloat16", 256, "a100", "triton", "size 256"),
        ({}, "bfloat16", 20, "h100", "triton", "size 20"),
        ({}, "bfloat16", 512, "h100", "plain", "size 512"),
        ({}, "float32", 64, "h100", "plain", "float32"),
        ({}, "float16", 64, "t4", "plain", "Ampere"),
        ({"dropout": 0.1}, "bfloat16", 64, "h100", "triton", "dropout"),
        ({"softcap": 50.0}, "bfloat16", 64, "h100", "triton", "soft-capping"),
        ({"alibi": True}, "bfloat16", 64, "h100", "triton", "ALiBi"),
    ],
)
def test_kernel_choice(with_triton, options, dtype, head_dim, hardware, kernel, reason):
    hardware = CPU if hardware == "cpu" else hardware_named(hardware)
    chosen, why = choose_kernel(AttentionSpec(1.0, **options), np.dtype(dtype), head_dim, False, hardware, {})
    assert chosen == kernel
    assert reason in why


@pytest.mark.parametrize(
    ("options", "is_packed", "switched_off", "kernel", "reason"),
    [
        ({}, True, [], "triton", "packed"),
        ({}, False, ["cudnn"], "triton", "no cudnn"),
        ({}, True, ["triton"], "cudnn", "no triton"),
        ({"alibi": True}, False, ["triton"], "plain", "no triton and cuDNN attention has no ALiBi"),
        ({}, False, ["triton", "cudnn"], "plain", "no triton and no cudnn"),
    ],
)
def test_each_gpu_kernel_stands_in_for_the_other(with_triton, options, is_packed, switched_off, kernel, reason):
    given = (AttentionSpec(1.0, **options), np.dtype("bfloat16"), 128, is_packed, hardware_named("h100"))
    chosen, why = choose_kernel(*given, {name: f"no {name}" for name in switched_off})
    assert chosen == kernel
    assert reason in why
