"""What the training benchmarks train: models, batch shapes, and real text to train them on."""

import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

WINDOWS = 7
WARM_UP_WINDOWS = 2  # one that compiles, and one after the wait for the other trainers
END_TOKEN = 0


@dataclass(frozen=True)
class Workload:
    config: dict
    rows: int
    block_size: int
    window_steps: int = 8
    lora_rank: int | None = None
    is_packed: bool = False

    @property
    def steps(self) -> int:
        return (WARM_UP_WINDOWS + WINDOWS) * self.window_steps


_GPT2 = {"model_type": "gpt2", "attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0}
_NEO = {"model_type": "gpt_neo", "hidden_size": 768, "num_heads": 12, "num_layers": 12}
_LLAMA = {"model_type": "llama", "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
_LLAMA |= {"num_key_value_heads": 8, "vocab_size": 128256, "tie_word_embeddings": True}
_QWEN3 = {"model_type": "qwen3", "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28}
_QWEN3 |= {"num_attention_heads": 16, "num_key_value_heads": 8, "tie_word_embeddings": True, "eos_token_id": END_TOKEN}
FOR_A_GPU = {
    "gpt2": Workload(_GPT2, 16, 1024, 20),
    "gpt2-large-batch": Workload(_GPT2, 64, 1024),
    "gpt2-dropout": Workload({"model_type": "gpt2"}, 16, 1024, 20),
    "gpt_neo": Workload(_NEO | {"attention_types": [[["global", "local"], 6]]}, 16, 1024, 20),
    "llama": Workload(_LLAMA, 4, 2048),
    "gpt2-medium": Workload(_GPT2 | {"n_embd": 1024, "n_layer": 24, "n_head": 16}, 12, 768),
    "qwen3-packed": Workload(_QWEN3, 4, 2048, is_packed=True),
    "llama-lora": Workload(_LLAMA, 4, 2048, lora_rank=16),
}

# With a small vocabulary, so that the layers count for more than the head.
_SMALL = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4, "max_position_embeddings": 1024}
_SMALL |= {"vocab_size": 4096, "bos_token_id": 0, "eos_token_id": 0}
_GATED = _SMALL | {"intermediate_size": 704, "num_key_value_heads": 2, "head_dim": 64}
_FAMILIES = {
    "gpt2": _SMALL,
    "gpt_neo": _SMALL | {"num_layers": 4, "attention_types": [[["global", "local"], 2]], "window_size": 128},
    "gptj": _SMALL | {"rotary_dim": 32},
    "gpt_neox": _SMALL | {"intermediate_size": 1024},
    "bloom": _SMALL,
    "opt": _SMALL | {"ffn_dim": 1024, "word_embed_proj_dim": 256},
    "xglm": _SMALL | {"ffn_dim": 1024},
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text"), _GATED),
}
_SMALL_LLAMA = _GATED | {"model_type": "llama", "max_position_embeddings": 8192}
FOR_A_CPU = {
    "cpu": Workload(_GPT2 | {"n_embd": 256, "n_layer": 4, "n_head": 4}, 8, 256, 2),
    # Steps as short as a GPU's, against which the host's own work shows.
    "brief": Workload(_SMALL_LLAMA | {"num_hidden_layers": 1}, 1, 256, 100),
    **{f"small-{name}": Workload(config | {"model_type": name}, 8, 256, 1) for name, config in _FAMILIES.items()},
    "small-odd": Workload(_SMALL_LLAMA, 7, 333, 1),
    "small-long": Workload(_SMALL_LLAMA | {"num_hidden_layers": 1}, 1, 8192, 1),
    "small-lora": Workload(_SMALL_LLAMA, 8, 256, 1, lora_rank=8),
    "small-packed": Workload(_SMALL_LLAMA, 2, 1024, 1, is_packed=True),
}
WORKLOADS = FOR_A_GPU | FOR_A_CPU


def python_sources() -> Iterator[str]:
    """All the Python that is installed here."""
    for folder in ("stdlib", "purelib"):
        for path in sorted(Path(sysconfig.get_path(folder)).rglob("*.py")):
            if folder == "purelib" or "site-packages" not in path.parts:
                yield path.read_text("utf-8", "ignore")


def source_tokens(count: int, vocab_size: int) -> np.ndarray:
    """At least so many if there are, from files that all differ, under a tokenizer trained on the first of them."""
    from flax_clm import DataTrainingArguments, ModelArguments
    from flax_clm.data.bpe import train_tokenizer
    from flax_clm.data.encoding import Encoder
    from flax_clm.data.sources import open_sources

    def source_of(texts: list[str]):
        return open_sources(DataTrainingArguments(train_dataset=texts), ModelArguments())[0].train

    texts, characters = {}, 0
    for text in python_sources():
        if characters > 6 * count + 5e6:
            break
        characters += len(text) * (text not in texts)
        texts[text] = None
    tokenizer = train_tokenizer([source_of(list(texts)[:300])], vocab_size)
    return np.concatenate([batch.ids for batch in Encoder(tokenizer, True).encode(source_of(list(texts)).chunks)])
