"""Dropout, the residual addition and the norm as one Triton kernel, and all their gradients as another."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from flax_clm.distributed.hardware import Hardware
from flax_clm.ops.gpu.elementwise import is_kept
from flax_clm.ops.gpu.launch import launch

_TILE = 2048  # elements
_PER_WARP = 512
_PROGRAMS = 528  # of the backward pass, each of which writes its own share of the weights' gradients


def _constants(x: jax.Array, bias: Any, keys: Any, epsilon: float, rate: float) -> dict[str, Any]:
    rows, length, width = x.shape
    block = triton.next_power_of_2(width)
    tile_rows = max(_TILE // block, 1)
    options = {"EPSILON": epsilon, "IS_CENTRED": bias is not None, "DROPOUT": 0.0 if keys is None else rate}
    sizes = {"TOKENS": rows * length, "LENGTH": length, "WIDTH": width, "ROWS": tile_rows, "BLOCK": block}
    return options | sizes | {"num_warps": min(tile_rows * block // _PER_WARP, 16)}


def _forward(residual: Any, scale: jax.Array, bias: Any, epsilon: float, rate: float, hardware: Hardware) -> tuple:
    x, update, keys = residual
    constants = _constants(x, bias, keys, epsilon, rate) | {"HAS_UPDATE": update is not None}
    grid = (triton.cdiv(constants["TOKENS"], constants["ROWS"]),)
    inputs = [x, update, keys, scale, bias]
    total, y = launch(norm_forward, inputs, [None if update is None else x, x], grid, hardware, **constants)
    residual = residual if update is None else residual._replace(x=total, update=update[:0])  # for the update's type
    return (residual.x, y), (residual, scale, bias)


def _backward(epsilon: float, rate: float, hardware: Hardware, saved: tuple, cotangents: tuple) -> tuple:
    residual, scale, bias = saved
    x, update, keys = residual
    constants = _constants(x, bias, keys, epsilon, rate)
    programs = min(_PROGRAMS, triton.cdiv(constants["TOKENS"], constants["ROWS"]))
    shares = jax.ShapeDtypeStruct((programs, 1 if bias is None else 2, len(scale)), jnp.float32)
    inputs, outputs = [x, keys, scale, *cotangents], [x, x if constants["DROPOUT"] else None, shares]
    d_x, d_dropped, shares = launch(norm_backward, inputs, outputs, (programs,), hardware, **constants)
    d_update = None if update is None else (d_x if d_dropped is None else d_dropped).astype(update.dtype)
    sums = shares.sum(axis=0)
    return type(residual)(d_x, d_update, None), sums[0], None if bias is None else sums[1]


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4, 5))
def triton_add_and_norm(
    residual: Any, scale: jax.Array, bias: jax.Array | None, epsilon: float, rate: float, hardware: Hardware
) -> tuple[jax.Array, jax.Array]:
    return _forward(residual, scale, bias, epsilon, rate, hardware)[0]


triton_add_and_norm.defvjp(_forward, _backward)


@triton.jit
def _tile(start, TOKENS, WIDTH, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    tokens, columns = start + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    return tokens, columns, tokens.to(tl.int64) * WIDTH + columns, (tokens < TOKENS) & (columns < WIDTH)


@triton.jit
def _dropped(x, keys, tokens, columns, TOKENS, LENGTH, WIDTH, DROPOUT: tl.constexpr):
    key = keys + 2 * (tl.minimum(tokens, TOKENS - 1) // LENGTH)
    return tl.where(is_kept(tokens % LENGTH * WIDTH, columns, key, DROPOUT), x * (1 / (1 - DROPOUT)), 0.0)


@triton.jit
def _standardised(x, is_real, WIDTH, EPSILON, IS_CENTRED: tl.constexpr):
    if IS_CENTRED:
        x = tl.where(is_real, x - tl.sum(x, 1, keep_dims=True) * (1 / WIDTH), 0.0)
    factor = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) * (1 / WIDTH) + EPSILON)
    return tl.where(is_real, x * factor, 0.0), factor


@triton.jit
def norm_forward(
    xs,
    updates,
    keys,
    scales,
    biases,
    totals,
    ys,
    HAS_UPDATE: tl.constexpr,
    EPSILON: tl.constexpr,
    IS_CENTRED: tl.constexpr,
    DROPOUT: tl.constexpr,
    TOKENS: tl.constexpr,
    LENGTH: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    tokens, columns, offsets, is_real = _tile(tl.program_id(0) * ROWS, TOKENS, WIDTH, ROWS, BLOCK)
    x = tl.load(xs + offsets, is_real, 0.0)
    if HAS_UPDATE:
        update = tl.load(updates + offsets, is_real, 0.0).to(tl.float32)
        if DROPOUT > 0:
            update = _dropped(update, keys, tokens, columns, TOKENS, LENGTH, WIDTH, DROPOUT)
        x = (x + update).to(x.dtype)
        tl.store(totals + offsets, x, is_real)
    y, _ = _standardised(x.to(tl.float32), is_real, WIDTH, EPSILON, IS_CENTRED)
    y *= tl.load(scales + columns, columns < WIDTH)
    if IS_CENTRED:
        y += tl.load(biases + columns, columns < WIDTH)
    tl.store(ys + offsets, y.to(x.dtype), is_real)


@triton.jit
def norm_backward(
    totals,
    keys,
    scales,
    d_totals,
    d_ys,
    d_xs,
    d_updates,
    shares,
    EPSILON: tl.constexpr,
    IS_CENTRED: tl.constexpr,
    DROPOUT: tl.constexpr,
    TOKENS: tl.constexpr,
    LENGTH: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    program, channels = tl.program_id(0), tl.arange(0, BLOCK)
    scale = tl.load(scales + channels, channels < WIDTH, 0.0)[None, :]
    d_scale = tl.zeros([ROWS, BLOCK], tl.float32)
    d_bias = tl.zeros([ROWS, BLOCK], tl.float32)
    for start in range(program * ROWS, TOKENS, tl.num_programs(0) * ROWS):
        tokens, columns, offsets, is_real = _tile(start, TOKENS, WIDTH, ROWS, BLOCK)
        x = tl.load(totals + offsets, is_real, 0.0)
        d_y = tl.load(d_ys + offsets, is_real, 0.0).to(tl.float32)
        d_total = tl.load(d_totals + offsets, is_real)
        standard, factor = _standardised(x.to(tl.float32), is_real, WIDTH, EPSILON, IS_CENTRED)
        d_scale += d_y * standard
        d_bias += d_y
        d_standard = d_y * scale
        d_x = d_standard - standard * (tl.sum(d_standard * standard, 1, keep_dims=True) * (1 / WIDTH))
        if IS_CENTRED:
            d_x -= tl.sum(d_standard, 1, keep_dims=True) * (1 / WIDTH)
        d_x = d_x * factor + d_total
        tl.store(d_xs + offsets, d_x.to(x.dtype), is_real)
        if DROPOUT > 0:
            d_update = _dropped(d_x, keys, tokens, columns, TOKENS, LENGTH, WIDTH, DROPOUT)
            tl.store(d_updates + offsets, d_update.to(x.dtype), is_real)

    shares += program * (2 if IS_CENTRED else 1) * WIDTH + channels
    tl.store(shares, tl.sum(d_scale, 0), channels < WIDTH)
    if IS_CENTRED:
        tl.store(shares + WIDTH, tl.sum(d_bias, 0), channels < WIDTH)
