import json
import os
import random
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from flax import serialization
from flax.traverse_util import flatten_dict

from flax_clm.distributed.sharding import local_hardware
from flax_clm.models.decoder import Decoder
from flax_clm.models.families import decoder_config
from flax_clm.models.fresh import init_params
from flax_clm.objectives import BoundModel, MicroBatch
from flax_clm.pretrained.config import build_config
from flax_clm.pretrained.model import PretrainedModel

ROOT = Path(__file__).parent.parent
PREDECESSOR = ROOT / "tests" / "fixtures" / "predecessor"
TOKENIZER = PREDECESSOR / "tokenizer"
TINY_GPT2 = "n_layer=1,n_embd=16,n_head=2,n_positions=32"
NO_DROPOUT = ("--config_overrides", f"{TINY_GPT2},attn_pdrop=0,resid_pdrop=0,embd_pdrop=0")

_SHAPE = {"vocab_size": 97, "bos_token_id": 0, "eos_token_id": 0, "max_position_embeddings": 64}
_SHAPE |= {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_GPT2 = _SHAPE | {"model_type": "gpt2", "attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0}
_LLAMA = _SHAPE | {"model_type": "llama", "intermediate_size": 48, "num_key_value_heads": 2}
_NEOX = _SHAPE | {"model_type": "gpt_neox", "intermediate_size": 48}
_FAIRSEQ = _SHAPE | {"ffn_dim": 48, "dropout": 0.0, "attention_dropout": 0.0}
_GEMMA = _LLAMA | {"head_dim": 16, "pad_token_id": 1}
_GEMMA2 = _GEMMA | {"sliding_window": 5, "query_pre_attn_scalar": 12}
_YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}

# Each family, and each option that changes its maths. Windows are shorter than the tests' sequences.
VARIANTS = {
    "gpt2": _GPT2,
    "gpt-sw3": _GPT2 | {"model_type": "gpt-sw3", "activation_function": "gelu"},
    "gpt2-options": _GPT2
    | {"scale_attn_by_inverse_layer_idx": True, "scale_attn_weights": False, "n_inner": 32}
    | {"tie_word_embeddings": False, "activation_function": "relu"},
    "gpt_neo": _SHAPE
    | {"model_type": "gpt_neo", "num_layers": 2, "attention_types": [[["global", "local"], 1]], "window_size": 4},
    "llama": _LLAMA,
    "llama-3": _LLAMA
    | {"tie_word_embeddings": True, "rope_theta": 500.0, "head_dim": 16, "pad_token_id": 3}
    | {"rope_scaling": _LLAMA3 | {"original_max_position_embeddings": 32}},
    "llama-biases": _LLAMA
    | {"attention_bias": True, "mlp_bias": True, "rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    "gptj": _GPT2 | {"model_type": "gptj", "rotary_dim": 4},
    "gpt_neox": _NEOX | {"rotary_pct": 0.5, "rotary_emb_base": 500},
    "gpt_neox-serial": _NEOX | {"use_parallel_residual": False, "attention_bias": False, "tie_word_embeddings": True},
    # Six heads, since ALiBi treats those beyond a power of two differently.
    "bloom": _SHAPE | {"model_type": "bloom", "hidden_size": 48, "num_attention_heads": 6},
    "opt": _FAIRSEQ | {"model_type": "opt"},
    "opt-350m": _FAIRSEQ | {"model_type": "opt", "do_layer_norm_before": False, "word_embed_proj_dim": 16},
    "opt-bare": _FAIRSEQ | {"model_type": "opt", "_remove_final_layer_norm": True, "enable_bias": False},
    "xglm": _FAIRSEQ | {"model_type": "xglm"},
    "mistral": _LLAMA | {"model_type": "mistral", "sliding_window": 5},
    "qwen2": _LLAMA | {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "qwen3": _LLAMA | {"model_type": "qwen3", "head_dim": 16, "rope_theta": 100.0, "rope_scaling": _YARN},
    "gemma": _GEMMA | {"model_type": "gemma"},
    "gemma2": _GEMMA2 | {"model_type": "gemma2", "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": _GEMMA2
    | {"model_type": "gemma3_text", "sliding_window_pattern": 2, "rope_theta": 900.0, "rope_local_base_freq": 50.0}
    | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
}


def tiny_model(variant, dtype=np.float32, noise=0.0, **options):
    """Fresh weights, plus normal `noise` on every one of them."""
    config = build_config(VARIANTS[variant] | options)
    decoder = Decoder(decoder_config(config), np.dtype(dtype), hardware=local_hardware())
    params = jax.jit(init_params, static_argnums=0)(decoder.config, jax.random.PRNGKey(0))
    rng = np.random.default_rng(0)
    params = jax.tree.map(
        lambda x: np.asarray(x) + np.float32(noise) * rng.standard_normal(x.shape, np.float32), params
    )
    return PretrainedModel(config, decoder, params)


def summed_loss(decoder, params, ids, targets):
    model = BoundModel(decoder, params)
    return model.cross_entropy(model.hidden_states(MicroBatch(ids, targets, None)), targets)


def random_ids(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 97, shape, np.int32)


def sample_text(seed, words):
    rng = random.Random(seed)
    choices = ["the ", "king ", "shall ", "not ", "speak, ", "my ", "lord.\n", "and ", "thou ", "art\n\n"]
    return "".join(rng.choices(choices, k=words))


CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def sample_chats(count, words=6):
    """Of one or two turns."""
    rng = random.Random(count)
    roles = (["user", "assistant"] * rng.randint(1, 2) for _ in range(count))
    return [
        {"messages": [{"role": role, "content": sample_text(rng.random(), rng.randint(1, words))} for role in chat]}
        for chat in roles
    ]


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": row} if isinstance(row, str) else row) + "\n" for row in rows))
    return path


def ids_of(blocks):
    return [id for index in range(len(blocks)) for id in blocks.block(index).ids.tolist()]


class Outcome(NamedTuple):
    status: int
    out: str
    log: str

    def ok(self):
        assert self.status == 0, self.log
        return self

    def refused(self, *words):
        """A failure whose message is at most two lines, and holds each of `words`."""
        assert words, "say what the message must hold"
        assert self.status != 0, self.log
        assert "Traceback" not in self.log, self.log
        message = self.log[self.log.index("Error: ") :].strip()
        assert len(message.splitlines()) <= 2, message
        for word in words:
            assert str(word) in message, message
        return self


def script_command(*argv):
    """With PyTorch hidden. The product must not need it, and transformers would spend a second importing it."""
    program = f"import runpy, sys; sys.modules['torch'] = None; sys.path[0] = {str(ROOT)!r}; sys.argv.pop(0); "
    program += "runpy.run_path(sys.argv[0], run_name='__main__')"
    return [sys.executable, "-c", program, str(ROOT / "run_clm_flax.py"), *map(str, argv)]


def run_script(*argv, devices=1, **environment):
    """`python run_clm_flax.py` in a new process, on simulated devices."""
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)} | environment
    done = subprocess.run(script_command(*argv), env=environment, capture_output=True, text=True, timeout=900)
    return Outcome(done.returncode, done.stdout, done.stderr)


def wait_until(is_so, seconds=120):
    deadline = time.monotonic() + seconds
    while not is_so():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def records(folder, having="step"):
    lines = (folder / "metrics.jsonl").read_text().split("\n")[:-1]
    return [record for record in map(json.loads, lines) if having in record]


def untimed_records(folder):
    timed = re.compile("time|per_second|tflops|mfu|wait|memory")
    return [{name: value for name, value in record.items() if not timed.search(name)} for record in records(folder)]


def flax_arrays(path):
    """A msgpack file as Flax itself reads it."""
    return flatten_dict(serialization.msgpack_restore(path.read_bytes()), sep="/")


def checkpoint_steps(folder):
    return sorted(int(path.name.split("-")[1]) for path in folder.glob("checkpoint-*"))


def snapshot(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_same_run(first, second):
    """Bit for bit: the finished model, the last checkpoint's optimizer, and every record."""
    last = f"checkpoint-{checkpoint_steps(first)[-1]}"
    (weights,) = [path.name for path in (first / last).glob("*_model.*")]
    for name in ("model.safetensors", f"{last}/{weights}", f"{last}/opt_state.msgpack"):
        assert (first / name).read_bytes() == (second / name).read_bytes(), name
    assert untimed_records(first) == untimed_records(second)
