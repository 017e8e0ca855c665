"""Functions of single elements that several kernels share."""

import math

import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))  # a GPU takes its exponentials in base 2
VERY_LOW = tl.constexpr(-1e30)  # where a running maximum starts. It is finite, so that a masked block makes no NaN


@triton.jit
def tanh(x):
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def is_kept(row_index, column_index, key, RATE: tl.constexpr):
    """`dropout.is_kept` of the sum of two indices. Each is multiplied before they broadcast, which spares a product."""
    stride = tl.load(key) | 1
    bits = (row_index.to(tl.uint32) * stride + tl.load(key + 1)) + column_index.to(tl.uint32) * stride
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return (bits ^ (bits >> 16)) >= int(RATE * 2**32)
