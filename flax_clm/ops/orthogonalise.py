"""Muon's Newton-Schulz iteration, which brings all of a matrix's singular values near 1."""

from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from flax_clm.distributed.sharding import by_rows
from flax_clm.ops.matmul import einsum

_COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # of x, x^3 and x^5, as in PyTorch and optax
_STEPS = 5


def orthogonalise(tree: Any, dtype: DTypeLike) -> Any:
    """Matrices of one shape go through it together, in `dtype`, which makes a few large products of many small ones."""
    matrices, structure = jax.tree.flatten(tree)
    alike = defaultdict(list)
    for number, matrix in enumerate(matrices):
        alike[matrix.shape].append(number)
    for numbers in alike.values():
        scaled = [(matrices[number] / (jnp.linalg.norm(matrices[number]) + 1e-8)).astype(dtype) for number in numbers]
        for number, matrix in zip(numbers, _iterate(by_rows(jnp.stack(scaled))), strict=True):
            matrices[number] = matrix.astype(jnp.float32)
    return jax.tree.unflatten(structure, matrices)


def _iterate(stack: jax.Array) -> jax.Array:
    """Of [matrices, rows, columns], each with a Frobenius norm of at most 1.

    The polynomial is formed on the smaller side, identity included, so that a large matrix is only ever multiplied.
    """
    linear, cubic, quintic = _COEFFICIENTS
    is_wide = stack.shape[1] <= stack.shape[2]
    identity = jnp.eye(min(stack.shape[1:]))
    for _ in range(_STEPS):
        gram = einsum("MRC,MSC->MRS" if is_wide else "MRC,MRD->MCD", stack, stack)
        square = einsum("MRS,MST->MRT", gram, gram)
        terms = linear * identity + cubic * gram.astype(jnp.float32) + quintic * square.astype(jnp.float32)
        factors = (terms.astype(stack.dtype), stack) if is_wide else (stack, terms.astype(stack.dtype))
        stack = einsum("MRS,MSC->MRC", *factors)
    return stack
