"""The three Triton kernels of flash attention. Each program owns one block of one head's tokens.

Tiles that no query can see are skipped, and only those at an edge are masked. The queries' gradient has a kernel of
its own, so no sum needs atomic additions, and results are the same on every run.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from flax_clm.ops.gpu.elementwise import LOG2_E, VERY_LOW, is_kept, tanh


@dataclass(frozen=True)
class Constants:
    """What a kernel is compiled for."""

    length: int
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    softcap: float  # 0 for none
    alibi: bool
    dropout: float
    is_limited: bool  # whether a window or the start of an example hides any earlier key
    queries: int = 0  # in a tile
    keys: int = 0


@triton.jit
def _block(array, start, head, TOKENS: tl.constexpr, HEADS: tl.constexpr, C: tl.constexpr):
    """Pointers to one head's [TOKENS,H] in this program's row of a [B,T,HEADS,H] array."""
    corner = array + ((tl.program_id(2) * C.length + start).to(tl.int64) * HEADS + head) * C.head_dim
    return corner + (tl.arange(0, TOKENS)[:, None] * (HEADS * C.head_dim) + tl.arange(0, C.head_dim)[None, :])


@triton.jit
def _q_block(joined, start, head, C: tl.constexpr):
    return _block(joined, start, head, C.queries, C.heads + 2 * C.kv_heads, C)


@triton.jit
def _kv_blocks(joined, start, kv_head, C: tl.constexpr):
    k_block = _block(joined, start, C.heads + kv_head, C.keys, C.heads + 2 * C.kv_heads, C)
    return k_block, k_block + C.kv_heads * C.head_dim


@triton.jit
def _by_query(array, queries, head, C: tl.constexpr):
    """Pointers into this program's row of a [B,N,T] array."""
    return array + (tl.program_id(2) * C.heads + head) * C.length + queries


@triton.jit
def _scores(products, queries, keys, slope, C: tl.constexpr):
    """The scores and their derivative. They aren't scaled yet: that joins the subtraction before the exponential."""
    scores, derivative = products, 1.0
    if C.softcap > 0:
        capped = tanh(products * (C.scale / C.softcap))
        scores, derivative = capped * (C.softcap / C.scale), 1 - capped * capped
    if C.alibi:
        scores -= (slope / C.scale) * (queries - keys).to(tl.float32)
    return scores, derivative


@triton.jit
def _is_visible(queries, keys, first_keys, C: tl.constexpr):
    return (keys <= queries) & (keys >= first_keys) if C.is_limited else keys <= queries


@triton.jit
def _dropped(weights, queries, keys, dropout_keys, head, C: tl.constexpr):
    """With the mask of `plain.keeps`. What is kept is scaled up later, once for each token."""
    if C.dropout > 0:
        key = dropout_keys + 2 * (tl.program_id(2) * C.heads + head)
        weights = tl.where(is_kept(queries * 65_537, keys, key, C.dropout), weights, 0.0)
    return weights


@triton.jit
def _own_queries(all_first_keys, C: tl.constexpr):
    """This program's first query, and the first key that each, any and all of its queries see.

    The last blocks have the most work, so they go first.
    """
    start = C.length - (tl.program_id(0) + 1) * C.queries
    first_keys = tl.load(all_first_keys + tl.program_id(2) * C.length + start + tl.arange(0, C.queries))
    first = tl.min(first_keys) // C.keys * C.keys if C.is_limited else 0
    return start, first_keys[:, None], first, tl.max(first_keys) if C.is_limited else 0


@triton.jit
def attention_forward(joined, all_first_keys, dropout_keys, slopes, outs, log_totals, C: tl.constexpr):
    start, first_keys, first, whole_from = _own_queries(all_first_keys, C)
    head, queries = tl.program_id(1), start + tl.arange(0, C.queries)
    q, slope = tl.load(_q_block(joined, start, head, C)), tl.load(slopes + head)

    # Online softmax: the sums so far are rescaled whenever a tile has a higher score.
    top = tl.full([C.queries], VERY_LOW, tl.float32)
    total = tl.full([C.queries], 0, tl.float32)
    mixed = tl.full([C.queries, C.head_dim], 0, tl.float32)
    for at in range(first, start + C.queries, C.keys):
        k_block, v_block = _kv_blocks(joined, at, head // (C.heads // C.kv_heads), C)
        keys = at + tl.arange(0, C.keys)[None, :]
        scores, _ = _scores(tl.dot(q, tl.load(k_block).T), queries[:, None], keys, slope, C)
        if (at + C.keys > start) | (at < whole_from):
            scores = tl.where(_is_visible(queries[:, None], keys, first_keys, C), scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * (C.scale * LOG2_E))
        odds, rescale = tl.exp2(scores * (C.scale * LOG2_E) - new_top[:, None]), tl.exp2(top - new_top)
        top, total = new_top, rescale * total + tl.sum(odds, 1)
        odds = _dropped(odds, queries[:, None], keys, dropout_keys, head, C)
        mixed = tl.dot(odds.to(q.dtype), tl.load(v_block), mixed * rescale[:, None])

    mixed *= (1 / (total * (1 - C.dropout)))[:, None]
    tl.store(_block(outs, start, head, C.queries, C.heads, C), mixed.to(q.dtype))
    tl.store(_by_query(log_totals, queries, head, C), top + tl.log2(total))


@triton.jit
def _gradients(products, d_weights, queries, keys, by_query, is_at_edge, dropout_keys, slopes, head, C: tl.constexpr):
    """A tile's weights and the gradient of its q . k, both still to be scaled. It may lie either way round."""
    first_keys, log_total, expected = by_query
    scores, derivative = _scores(products, queries, keys, tl.load(slopes + head), C)
    weights = tl.exp2(scores * (C.scale * LOG2_E) - log_total)
    if is_at_edge:
        weights = tl.where(_is_visible(queries, keys, first_keys, C), weights, 0.0)
    kept = _dropped(weights, queries, keys, dropout_keys, head, C)
    d_scores = kept * d_weights - weights * expected if C.dropout > 0 else weights * (d_weights - expected)
    return kept, d_scores * derivative


@triton.jit
def attention_dq(
    joined, all_first_keys, dropout_keys, slopes, d_outs, log_totals, outs, d_joined, all_expected, C: tl.constexpr
):
    """It also writes each query's d_out . out, which the next kernel needs too."""
    start, first_keys, first, whole_from = _own_queries(all_first_keys, C)
    head, queries = tl.program_id(1), start + tl.arange(0, C.queries)[:, None]
    q = tl.load(_q_block(joined, start, head, C))
    d_out = tl.load(_block(d_outs, start, head, C.queries, C.heads, C))
    out = tl.load(_block(outs, start, head, C.queries, C.heads, C))
    expected = tl.sum(d_out.to(tl.float32) * out.to(tl.float32), 1, keep_dims=True) * (1 - C.dropout)
    tl.store(_by_query(all_expected, queries, head, C), expected)
    by_query = (first_keys, tl.load(_by_query(log_totals, queries, head, C)), expected)

    d_q = tl.full([C.queries, C.head_dim], 0, tl.float32)
    for at in range(first, start + C.queries, C.keys):
        k_block, v_block = _kv_blocks(joined, at, head // (C.heads // C.kv_heads), C)
        k, keys = tl.load(k_block), at + tl.arange(0, C.keys)[None, :]
        products, d_weights = tl.dot(q, k.T), tl.dot(d_out, tl.load(v_block).T)
        is_at_edge = (at + C.keys > start) | (at < whole_from)
        _, d_products = _gradients(
            products, d_weights, queries, keys, by_query, is_at_edge, dropout_keys, slopes, head, C
        )
        d_q = tl.dot(d_products.to(q.dtype), k, d_q)
    tl.store(_q_block(d_joined, start, head, C), (d_q * (C.scale / (1 - C.dropout))).to(q.dtype))


@triton.jit
def attention_dkv(
    joined,
    all_first_keys,
    dropout_keys,
    slopes,
    d_outs,
    log_totals,
    all_expected,
    query_ranges,
    _same_as_d_joined,
    d_joined,
    C: tl.constexpr,
):
    """Its tiles are [keys, queries], and it goes through every query head that shares its key head."""
    start, kv_head, row = tl.program_id(0) * C.keys, tl.program_id(1), tl.program_id(2)
    keys = start + tl.arange(0, C.keys)[:, None]
    k_block, v_block = _kv_blocks(joined, start, kv_head, C)
    k, v = tl.load(k_block), tl.load(v_block)
    own_range = query_ranges + 2 * (row * tl.num_programs(0) + tl.program_id(0))
    whole_until = tl.load(own_range) if C.is_limited else C.length
    stop = tl.load(own_range + 1) if C.is_limited else C.length

    d_k = tl.full([C.keys, C.head_dim], 0, tl.float32)
    d_v = tl.full([C.keys, C.head_dim], 0, tl.float32)
    for member in range(C.heads // C.kv_heads):
        head = kv_head * (C.heads // C.kv_heads) + member
        for at in range(start // C.queries * C.queries, stop, C.queries):
            queries = at + tl.arange(0, C.queries)
            q = tl.load(_q_block(joined, at, head, C))
            d_out = tl.load(_block(d_outs, at, head, C.queries, C.heads, C))
            by_query = (
                tl.load(all_first_keys + row * C.length + queries)[None, :],
                tl.load(_by_query(log_totals, queries, head, C))[None, :],
                tl.load(_by_query(all_expected, queries, head, C))[None, :],
            )
            products, d_weights = tl.dot(k, q.T), tl.dot(v, d_out.T)
            is_at_edge = (at < start + C.keys) | (at + C.queries > whole_until)
            weights, d_products = _gradients(
                products, d_weights, queries[None, :], keys, by_query, is_at_edge, dropout_keys, slopes, head, C
            )
            d_v = tl.dot(weights.to(k.dtype), d_out, d_v)
            d_k = tl.dot(d_products.to(k.dtype), q, d_k)

    d_k_block, d_v_block = _kv_blocks(d_joined, start, kv_head, C)
    tl.store(d_k_block, (d_k * (C.scale / (1 - C.dropout))).to(k.dtype))
    tl.store(d_v_block, (d_v * (1 / (1 - C.dropout))).to(k.dtype))
