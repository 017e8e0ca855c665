"""How much arithmetic a token takes, and how much a device can do."""

import re

from flax_clm.models.config import DecoderConfig

# Dense bfloat16 TFLOP/s by JAX's name for the device, first match first. A TPU v2 or v3 chip is two devices.
_PEAKS = {
    "TPU v2": 45 / 2,
    "TPU v3": 123 / 2,
    "TPU v4$": 275,
    "TPU v5( lite|e)": 197,
    "TPU v5p?$": 459,
    "TPU v6( lite|e)": 918,
    r"(?!.*MIG).*\bA100\b": 312,
    r"(?!.*MIG).*\bH100 PCIe": 756,
    r"(?!.*MIG).*\bH[12]00 NVL": 835,
    r"(?!.*MIG).*\bG?H[12]00\b": 989,
}


def peak_tflops(device_kind: str) -> float | None:
    return next((peak for pattern, peak in _PEAKS.items() if re.match(pattern, device_kind)), None)


def flops_per_token(config: DecoderConfig, block_size: int, recomputed: bool = False, adapted: int = 0) -> int:
    """Of the matrix products, forward and backward. As is usual, masked scores count too.

    `recomputed` adds the layers' second forward pass. Beside `adapted` parameters of LoRA, weights get no gradient.
    """
    projections = 2 * config.width * config.head_dim * (config.heads + config.kv_heads)
    mlp = (3 if config.gated_mlp else 2) * config.width * config.mlp_width
    keys = sum(min(layer.attention.window or block_size, block_size) for layer in config.layers)
    scores = 2 * keys * config.heads * config.head_dim
    outside = (
        config.vocab_size * (config.embedding_width or config.width) + 2 * (config.embedding_width or 0) * config.width
    )
    passes, inside = 2 if adapted else 3, len(config.layers) * (projections + mlp)
    return 2 * ((passes + recomputed) * inside + (3 + recomputed) * (scores + adapted) + passes * outside)
