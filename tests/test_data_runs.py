"""Whole runs on streams, mixtures and chats."""

import json

import numpy as np
import pytest
import yaml

import flax_clm
from tests.helpers import (
    CHATML,
    NO_DROPOUT,
    TINY_GPT2,
    TOKENIZER,
    assert_same_run,
    checkpoint_steps,
    records,
    run_script,
    sample_chats,
    sample_text,
    untimed_records,
    write_rows,
)
from tests.test_hosts import Pod


@pytest.fixture
def kinds(flags, tmp_path, text_file, chat_tokenizer):
    """The command line of each kind of run."""
    at = flags.index("--train_file")
    common = [*flags[:at], *flags[at + 2 :], "--tokenizer_name", chat_tokenizer, "--block_size", 32, "--do_eval"]
    for name, count in {"short": 10, "long": 100}.items():
        write_rows(tmp_path / "rows" / f"{name}.jsonl", [sample_text(seed, 3) for seed in range(count)])
    chats = write_rows(tmp_path / "chats.jsonl", sample_chats(40, words=2))
    sources = [
        {"name": "talk", "train_file": str(chats), "weight": 1},
        {"train_file": [str(tmp_path / "rows")], "streaming": True, "shuffle_buffer_size": 5, "weight": 2},
        {"train_file": str(text_file), "weight": 1, "isolate_documents": True},
    ]
    (tmp_path / "mixed.yaml").write_text(yaml.safe_dump({"mixture": sources}))
    return {
        "streamed": [*common, "--train_file", tmp_path / "rows", "--streaming", "--shuffle_buffer_size", 5],
        "chats": [*common, "--train_file", chats],
        "mixed": [tmp_path / "mixed.yaml", *common],
    }


@pytest.mark.parametrize("kind", ["streamed", "chats", "mixed"])
def test_runs_resume_bit_for_bit(cli, kinds, tmp_path, out, kind):
    cli(*kinds[kind], "--output_dir", tmp_path / "unbroken").ok()
    cli(*kinds[kind], "--stop_steps", 3).ok()
    cli(*kinds[kind]).ok()
    assert_same_run(out, tmp_path / "unbroken")
    last = records(out, "eval_loss")[-1]
    if kind == "mixed":
        losses = [last[f"eval_{name}_loss"] for name in ("talk", "rows", "train")]
        assert last["eval_loss"] == pytest.approx(np.average(losses, weights=[1, 2, 1]))
    if kind == "chats":
        assert json.loads((out / "generation_config.json").read_text())["eos_token_id"] == [513, 0]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["streamed", "chats", "mixed"])
def test_two_hosts_equal_one_and_resume_bit_for_bit(kinds, tmp_path, out, kind):
    flags = [*kinds[kind], "--per_device_train_batch_size", 1, *["--fsdp"] * (kind == "mixed")]
    own_disk = ("--output_dir", tmp_path / "second", "--cache_dir", tmp_path / "second_cache")
    run_script(*flags, *NO_DROPOUT, "--output_dir", tmp_path / "one", devices=4).ok()
    Pod(*flags, *NO_DROPOUT, "--output_dir", tmp_path / "two", second=own_disk).ok()
    assert untimed_records(tmp_path / "two") == [
        pytest.approx(each, 1e-5) for each in untimed_records(tmp_path / "one")
    ]
    Pod(*flags, "--output_dir", tmp_path / "unbroken", second=own_disk).ok()
    Pod(*flags, "--stop_steps", 3, second=own_disk).ok()
    Pod(*flags, second=own_disk).ok()
    assert_same_run(out, tmp_path / "unbroken")


def test_a_stream_that_breaks_off_saves_the_steps_so_far(cli, flags, tmp_path, out, monkeypatch):
    monkeypatch.setattr("flax_clm.data.reading.rows.CHUNK_CHARACTERS", 500)
    monkeypatch.setattr("flax_clm.data.encoding._BATCH_CHARACTERS", 100)
    path = write_rows(tmp_path / "a.jsonl", [*(sample_text(seed, 9) for seed in range(60)), {"text": 7}])
    flags += ["--train_file", path, "--streaming", "--shuffle_buffer_size", 4, "--save_steps", 99]
    cli(*flags, "--max_steps", -1).refused("--streaming needs --max_steps")
    cli(*flags, "--max_steps", 50).refused("line 61")
    assert checkpoint_steps(out) == [records(out)[-1]["step"]]


def test_python_takes_lists_and_datasets(out):
    import datasets

    model = flax_clm.ModelArguments(model_type="gpt2", config_overrides=TINY_GPT2, tokenizer_name=TOKENIZER)
    data, args = flax_clm.DataTrainingArguments(block_size=16), flax_clm.TrainingArguments(output_dir=out, max_steps=2)
    texts = [sample_text(seed, 20) for seed in range(9)]
    result = flax_clm.train(model, data, args, train_dataset=texts)
    again = flax_clm.train(model, data, args, train_dataset=datasets.Dataset.from_dict({"Content": texts}))
    assert again.history == result.history
    scores = flax_clm.evaluate(flax_clm.ModelArguments(model_name_or_path=out), data, args, eval_dataset=["the king"])
    assert scores["eval_tokens"] == len(result.model.tokenizer("the king")["input_ids"])


def test_preview_marks_what_is_trained_on(cli, kinds, tmp_path, out):
    shown = cli(*kinds["mixed"], "--blocks", 1, command="preview").ok().out
    assert "Training: talk (25% of the tokens): 38 chats" in shown
    assert "Validation: train (25% of the tokens): 1 document," in shown
    assert shown.count("===== Block") == 3
    assert not out.exists()

    (tmp_path / "t.jinja").write_text(CHATML)
    write_rows(
        tmp_path / "a.jsonl", [{"prompt": "Hi\x1b[0m\r", "completion": "café"}, {"prompt": "a", "completion": "b"}]
    )
    flags = (
        "--train_file",
        tmp_path / "a.jsonl",
        "--tokenizer_name",
        TOKENIZER,
        "--chat_template",
        tmp_path / "t.jinja",
    )
    assert cli(*flags, command="preview").ok().out.split(" =====\n")[1] == (
        "<|im_start|>user\nHi\\x1b[0m\\r<|im_end|>\n<|im_start|>assistant\n⟦café<|im_end|>\n<|endoftext|>⟧\n.....\n"
        "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n⟦b<|im_end|>\n<|endoftext|>⟧\n"
    )
