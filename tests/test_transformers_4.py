"""What we save, as transformers 4.57 reads it. That version is installed beside the environment's own."""

import dataclasses
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import transformers

from flax_clm import DataTrainingArguments, ModelArguments, save_pretrained
from flax_clm.data.bpe import train_tokenizer
from flax_clm.data.sources import open_sources
from flax_clm.pretrained.tokenizer import as_reloaded
from tests.helpers import TOKENIZER, VARIANTS, tiny_model

pytest.importorskip("torch")
pytestmark = pytest.mark.slow

TEXT = "It's 12345, my lord; and the king shall speak <extra> of café.\n\n  Twice."
# Those whose config the Flax classes read in full. The tied Llama is the one that needs its head written out.
WITH_FLAX = {"gpt2": {}, "gpt_neo": {}, "gptj": {}, "opt": {}, "xglm": {}, "gemma": {}}
WITH_FLAX |= {"llama": {"tie_word_embeddings": True}, "mistral": {"sliding_window": 64}}
WITH_FLAX |= {"bloom": {"num_attention_heads": 4}}  # its Flax class crashes unless that is a power of two

READER = """
import sys, pathlib, numpy, torch, transformers as t
assert t.__version__.startswith("4.57")
for folder in pathlib.Path(sys.argv[1]).iterdir():
    ids = numpy.array([t.AutoTokenizer.from_pretrained(folder)(sys.argv[2])["input_ids"]])
    if folder.name.startswith("flax"):
        (folder / "model.safetensors").unlink()
        model = t.FlaxAutoModelForCausalLM.from_pretrained(folder)
        assert not model._missing_keys, folder
        logits = model(ids, attention_mask=numpy.ones_like(ids)).logits
    else:
        options = {"attn_implementation": "eager", "output_loading_info": True}
        model, report = t.AutoModelForCausalLM.from_pretrained(folder, **options)
        assert not any(report.values()), (folder, report)
        logits = model(torch.tensor(ids)).logits.detach()
    numpy.savez(folder / "read.npz", ids=ids, logits=numpy.asarray(logits))
"""


def test_logits_and_token_ids_agree(tmp_path):
    packages = ["transformers==4.57.6", "huggingface_hub<1", "tokenizers==0.22.1"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", tmp_path / "old", *packages], check=True
    )

    generic = transformers.PreTrainedTokenizerFast(tokenizer_file=str(TOKENIZER / "tokenizer.json"))
    generic.add_special_tokens({"additional_special_tokens": ["<extra>"]})
    tokenizers = [
        train_tokenizer([open_sources(DataTrainingArguments(train_dataset=[TEXT]), ModelArguments())[0].train], 280),
        generic,
    ]
    backend = json.loads(generic.backend_tokenizer.to_str())["model"]
    vocabulary = {"vocab": backend["vocab"], "merges": list(map(tuple, backend["merges"]))}
    # Version 4 rebuilds what this class adds to a text from its settings.
    tokenizers.append(transformers.GPTNeoXTokenizer(**vocabulary, add_bos_token=True, add_eos_token=True))
    cases = {name: (name, {}) for name in VARIANTS} | {f"flax-{name}": (name, more) for name, more in WITH_FLAX.items()}
    models = {}
    for index, (name, (variant, options)) in enumerate(cases.items()):
        model = tiny_model(variant, noise=0.2, vocab_size=520, **options)
        models[name] = dataclasses.replace(model, tokenizer=as_reloaded(tokenizers[index % 3], model.config))
        save_pretrained(models[name], tmp_path / "models" / name)

    environment = os.environ | {"PYTHONPATH": str(tmp_path / "old"), "HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, "-c", READER, tmp_path / "models", TEXT], env=environment, check=True)
    for name, model in models.items():
        read = np.load(tmp_path / "models" / name / "read.npz")
        assert read["ids"][0].tolist() == model.tokenizer(TEXT)["input_ids"], name
        np.testing.assert_allclose(model(read["ids"]), read["logits"], atol=1e-4, rtol=0, err_msg=name)
