import dataclasses
import re
import subprocess
import sys

import jax
import pytest
import transformers
import yaml

from docs.make_flags import flags_page
from flax_clm import save_pretrained
from flax_clm.arguments.command_line import parse_training_flags
from flax_clm.cli import main
from tests.helpers import ROOT, TOKENIZER, records, sample_chats, sample_text, tiny_model, write_rows


def test_the_python_examples_run(tmp_path):
    (tmp_path / "stdlib.txt").write_text(sample_text(0, 20_000))
    program = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text(), re.S))
    subprocess.run(
        [sys.executable, "-c", f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{program}"], cwd=tmp_path, check=True
    )
    assert (tmp_path / "mine" / "model" / "model.safetensors").exists()


def test_the_page_of_flags_is_current():
    assert (ROOT / "docs" / "flags.md").read_text() == flags_page() + "\n", "python docs/make_flags.py > docs/flags.md"


def test_the_docs_name_only_flags_and_pages_that_exist(capsys):
    for command in ("train", "preview", "check", "export", "push", "generate", "plot"):
        with pytest.raises(SystemExit):
            main([command, "--help"])
    known = set(re.findall(r"--\w+", capsys.readouterr().out + flags_page())) | {"--no_FLAG", "--FLAG"}
    known |= {name.replace("--", "--no_") for name in known}
    for page in [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *(ROOT / "docs").glob("*.md")]:
        text = page.read_text()
        assert set(re.findall(r"`(--\w+)", text)) - known <= {"--learn", "--gpus"}, page
        for target in re.findall(r"\]\((?!https://)([^)#]+)", text):
            assert (page.parent / target).exists(), (page, target)


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.yaml")), ids=lambda path: path.stem)
def test_an_example_runs_when_shrunk(cli, path, tmp_path, out, chat_tokenizer):
    """Its recipe stays. Its model, data and sizes give way to tiny, local ones."""
    parse_training_flags([str(path)])
    given = yaml.safe_load(path.read_text())
    text = str(
        write_rows(
            tmp_path / "a.jsonl", [{given.get("text_column_name", "text"): sample_text(n, 40)} for n in range(40)]
        )
    )
    tiny = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 64}
    if "model_name_or_path" in given:
        tokenizer = transformers.AutoTokenizer.from_pretrained(chat_tokenizer)
        model = tiny_model("llama" if "lora_rank" in given else "gpt_neo", vocab_size=len(tokenizer))
        save_pretrained(dataclasses.replace(model, tokenizer=tokenizer), tmp_path / "base")
    question = {"activity_label": "a", "ctx_a": "b", "ctx_b": "c", "endings": ["d", "e"], "label": 0}
    smaller = {
        "model_name_or_path": str(tmp_path / "base"),
        "config_overrides": tiny | ({"intermediate_size": 32} if given.get("model_type") == "llama" else {}),
        "tokenizer_name": str(TOKENIZER),
        "tokenizer_vocab_size": 280,
        "chat_template": str(chat_tokenizer),
        "mixture": [source | {"train_file": text} for source in given.get("mixture", [])],
        "train_file": str(write_rows(tmp_path / "b.jsonl", sample_chats(30, 2))) if "lora_rank" in given else text,
        "eval_tasks": [f"hellaswag={write_rows(tmp_path / 'c.jsonl', [question])}"],
        "total_train_batch_tokens": 256 * jax.device_count(),
        **dict.fromkeys(("total_train_batch_size", "per_device_train_batch_size", "lr_decay_steps", "warmup_steps"), 2),
    }
    shrunk = {name: smaller.get(name, value) for name, value in given.items() if not name.startswith("dataset_")}
    shrunk |= {"train_file": text} if "dataset_name" in given else {}
    (tmp_path / "shrunk.yaml").write_text(yaml.safe_dump(shrunk))
    assert (
        "Warning"
        not in cli(tmp_path / "shrunk.yaml", "--block_size", 64, "--max_steps", 4, "--output_dir", out).ok().log
    )
    assert records(out, "eval_loss")[-1]["step"] == 4
