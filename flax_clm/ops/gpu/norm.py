"""Dropout, the residual addition and the norm as one Triton kernel, and all their gradients as another."""

import functools
from dataclasses import dataclass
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


@dataclass(frozen=True)
class _Constants:
    """What both kernels are compiled for."""

    epsilon: float
    is_centred: bool
    dropout: float
    tokens: int
    length: int
    width: int
    rows: int  # of a tile
    block: int  # a tile's columns

    @classmethod
    def of(cls, x: jax.Array, bias: Any, keys: Any, epsilon: float, rate: float) -> "_Constants":
        batch, length, width = x.shape
        block, dropout = triton.next_power_of_2(width), 0.0 if keys is None else rate
        return cls(epsilon, bias is not None, dropout, batch * length, length, width, max(_TILE // block, 1), block)

    @property
    def tiles(self) -> int:
        return triton.cdiv(self.tokens, self.rows)

    @property
    def warps(self) -> int:
        return min(self.rows * self.block // _PER_WARP, 16)


def _forward(residual: Any, scale: jax.Array, bias: Any, epsilon: float, rate: float, hardware: Hardware) -> tuple:
    x, update, keys = residual
    constants = _Constants.of(x, bias, keys, epsilon, rate)
    inputs, outputs = [x, update, keys, scale, bias], [None if update is None else x, x]
    options = {"C": constants, "HAS_UPDATE": update is not None, "num_warps": constants.warps}
    total, y = launch(norm_forward, inputs, outputs, (constants.tiles,), hardware, **options)
    residual = residual if update is None else residual._replace(x=total, update=update[:0])  # for the update's type
    return (residual.x, y), (residual, scale, bias)


def _backward(epsilon: float, rate: float, hardware: Hardware, saved: tuple, cotangents: tuple) -> tuple:
    residual, scale, bias = saved
    x, update, keys = residual
    constants = _Constants.of(x, bias, keys, epsilon, rate)
    programs = min(_PROGRAMS, constants.tiles)
    shares = jax.ShapeDtypeStruct((programs, 1 if bias is None else 2, len(scale)), jnp.float32)
    inputs, outputs = [x, keys, scale, *cotangents], [x, x if constants.dropout else None, shares]
    options = {"C": constants, "num_warps": constants.warps}
    d_x, d_dropped, shares = launch(norm_backward, inputs, outputs, (programs,), hardware, **options)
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
def _tile(start, C: tl.constexpr):
    tokens, columns = start + tl.arange(0, C.rows)[:, None], tl.arange(0, C.block)[None, :]
    return tokens, columns, tokens.to(tl.int64) * C.width + columns, (tokens < C.tokens) & (columns < C.width)


@triton.jit
def _dropped(x, keys, tokens, columns, C: tl.constexpr):
    key = keys + 2 * (tl.minimum(tokens, C.tokens - 1) // C.length)
    return tl.where(is_kept(tokens % C.length * C.width, columns, key, C.dropout), x * (1 / (1 - C.dropout)), 0.0)


@triton.jit
def _standardised(x, is_real, C: tl.constexpr):
    if C.is_centred:
        x = tl.where(is_real, x - tl.sum(x, 1, keep_dims=True) * (1 / C.width), 0.0)
    factor = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) * (1 / C.width) + C.epsilon)
    return tl.where(is_real, x * factor, 0.0), factor


@triton.jit
def norm_forward(xs, updates, keys, scales, biases, totals, ys, HAS_UPDATE: tl.constexpr, C: tl.constexpr):
    tokens, columns, offsets, is_real = _tile(tl.program_id(0) * C.rows, C)
    x = tl.load(xs + offsets, is_real, 0.0)
    if HAS_UPDATE:
        update = tl.load(updates + offsets, is_real, 0.0).to(tl.float32)
        if C.dropout > 0:
            update = _dropped(update, keys, tokens, columns, C)
        x = (x + update).to(x.dtype)
        tl.store(totals + offsets, x, is_real)
    y, _ = _standardised(x.to(tl.float32), is_real, C)
    y *= tl.load(scales + columns, columns < C.width)
    if C.is_centred:
        y += tl.load(biases + columns, columns < C.width)
    tl.store(ys + offsets, y.to(x.dtype), is_real)


@triton.jit
def norm_backward(totals, keys, scales, d_totals, d_ys, d_xs, d_updates, shares, C: tl.constexpr):
    program, channels = tl.program_id(0), tl.arange(0, C.block)
    scale = tl.load(scales + channels, channels < C.width, 0.0)[None, :]
    d_scale = tl.full([C.rows, C.block], 0, tl.float32)
    d_bias = tl.full([C.rows, C.block], 0, tl.float32)
    for start in range(program * C.rows, C.tokens, tl.num_programs(0) * C.rows):
        tokens, columns, offsets, is_real = _tile(start, C)
        x = tl.load(totals + offsets, is_real, 0.0)
        d_y = tl.load(d_ys + offsets, is_real, 0.0).to(tl.float32)
        d_total = tl.load(d_totals + offsets, is_real)
        standard, factor = _standardised(x.to(tl.float32), is_real, C)
        d_scale += d_y * standard
        d_bias += d_y
        d_standard = d_y * scale
        d_x = d_standard - standard * (tl.sum(d_standard * standard, 1, keep_dims=True) * (1 / C.width))
        if C.is_centred:
            d_x -= tl.sum(d_standard, 1, keep_dims=True) * (1 / C.width)
        d_x = d_x * factor + d_total
        tl.store(d_xs + offsets, d_x.to(x.dtype), is_real)
        if C.dropout > 0:
            d_update = _dropped(d_x, keys, tokens, columns, C)
            tl.store(d_updates + offsets, d_update.to(x.dtype), is_real)

    shares += program * (2 if C.is_centred else 1) * C.width + channels
    tl.store(shares, tl.sum(d_scale, 0), channels < C.width)
    if C.is_centred:
        tl.store(shares + C.width, tl.sum(d_bias, 0), channels < C.width)
