import json
import re
import shlex
import shutil

import numpy as np
import pytest
from flax import serialization

from flax_clm import ModelError, load_pretrained
from tests.helpers import PREDECESSOR, flax_arrays, records, snapshot


def replay_flags(family, tmp_path):
    reference = json.loads((PREDECESSOR / family / "reference.json").read_text())
    np.save(tmp_path / "batches.npy", np.array(reference["batches"]).reshape(-1, 64))
    return reference, [
        *("--train_file", tmp_path / "batches.npy", "--no_shuffle", "--do_train", "--output_dir", tmp_path / "out"),
        *("--per_device_train_batch_size", 4, "--num_train_epochs", 1, "--logging_steps", 1, "--save_steps", 10),
        *("--learning_rate", 1e-3, "--warmup_steps", 5, "--weight_decay", 0.1, "--max_grad_norm", 0),
        *("--dtype", "float32"),
    ]


def assert_files_close(ours, theirs):
    got, wanted = flax_arrays(ours), flax_arrays(theirs)
    assert got.keys() == wanted.keys()
    for name in wanted:
        np.testing.assert_allclose(got[name], wanted[name], atol=2e-5, rtol=0, err_msg=name, strict=True)


@pytest.mark.parametrize("family", ["gpt2", "gpt_neo"])
def test_replays_the_predecessors_run(cli, tmp_path, out, family):
    reference, flags = replay_flags(family, tmp_path)
    cli(*flags, "--model_name_or_path", PREDECESSOR / family / "step-0").ok()
    np.testing.assert_allclose(
        [record["train_loss"] for record in records(out)], reference["losses"], atol=2e-5, rtol=0
    )
    rates = [record["train_learning_rate"] for record in records(out)]
    np.testing.assert_allclose(rates, reference["learning_rates"], atol=1e-9)
    assert_files_close(out / "flax_model.msgpack", PREDECESSOR / family / "step-30" / "flax_model.msgpack")

    ours, theirs = out / "checkpoint-10" / "opt_state.msgpack", PREDECESSOR / family / "step-10" / "opt_state.msgpack"
    assert_files_close(ours, theirs)
    assert serialization.msgpack_restore(ours.read_bytes())["1"] == {"inner_state": {}}


RESUME = "--resume_from_checkpoint"
# As against PyTorch. The stored Gemma logits are themselves 2.5e-5 from a float64 run.
LOGITS_BOUND = 1e-4


@pytest.mark.parametrize("family", ["gpt2", "gpt_neo"])
def test_continues_the_notebooks_checkpoint_and_never_writes_into_it(cli, tmp_path, out, family):
    reference, flags = replay_flags(family, tmp_path)
    folder = shutil.copytree(PREDECESSOR / family / "step-10", tmp_path / "only-copy")
    before = snapshot(folder)
    assert "dropout key" in cli(*flags, RESUME, folder, "--stop_steps", 15).ok().log
    cli(*flags, RESUME, folder).ok()
    assert [record["step"] for record in records(out)] == list(range(11, 31))
    np.testing.assert_allclose(
        [each["train_loss"] for each in records(out)], reference["losses"][10:], atol=2e-5, rtol=0
    )
    assert_files_close(out / "flax_model.msgpack", PREDECESSOR / family / "step-30" / "flax_model.msgpack")

    for target in (folder, folder / "inside"):
        cli(*flags, RESUME, folder, "--output_dir", target, "--overwrite_output_dir").refused("checkpoint")
    cli(out, folder, "--overwrite_output_dir", command="export").refused("is a checkpoint")
    assert snapshot(folder) == before


@pytest.mark.parametrize(
    ("folder", "step", "adam", "said"),
    [
        ("chain/ckpt-4", 5, "1/0/", "dropout key"),
        ("multisteps/ckpt-8", 4, "inner_opt_state/1/0/", "half-finished accumulation"),
        ("adafactor/ckpt-4", 5, None, "Adafactor's state"),
    ],
)
def test_clippys_checkpoints(cli, tmp_path, out, folder, step, adam, said):
    folder, (_, flags) = PREDECESSOR / "clippy" / folder, replay_flags("gpt2", tmp_path)
    assert said in cli(*flags, RESUME, folder, "--stop_steps", step).ok().log
    ours = out / f"checkpoint-{step}"
    np.testing.assert_equal(flax_arrays(ours / "flax_model.msgpack"), flax_arrays(folder / "flax_model.msgpack"))
    moments, theirs = flax_arrays(ours / "opt_state.msgpack"), flax_arrays(folder / "opt_state.msgpack")
    assert moments.pop("2/count") == step
    for name, array in moments.items():
        np.testing.assert_array_equal(array, theirs[adam + name.removeprefix("0/")] if adam else 0)
    assert json.loads((ours / "training_state.json").read_text())["rows_consumed"] == 4 * step
    cli(*flags, RESUME, folder, "--stop_steps", step + 1).ok()
    assert [record["step"] for record in records(out)] == [step + 1]


@pytest.mark.parametrize("family", ["bloom", "gemma", "gptj", "llama", "mistral", "opt", "xglm"])
def test_each_familys_logits(family):
    folder = PREDECESSOR / "families" / family
    model = load_pretrained(
        folder, dtype="float32", config_overrides="sliding_window=9" if family == "mistral" else None
    )
    reference = np.load(folder / "reference.npz")
    np.testing.assert_allclose(model(reference["input_ids"]), reference["logits"], atol=LOGITS_BOUND, rtol=0)


def with_options(source, folder, **options):
    shutil.copytree(PREDECESSOR / source, folder)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | options))
    return folder


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("mistral", {"sliding_window": 8}),
        ("llama", {"rope_theta": 500.0}),
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}, "tie_word_embeddings": True}),
        ("gemma", {"rope_theta": 500.0, "hidden_act": "relu"}),
    ],
)
def test_an_option_that_old_flax_ignored_must_be_settled(cli, tmp_path, family, options):
    folder = with_options(f"families/{family}", tmp_path / "model", **options)
    log = cli(folder, tmp_path / "unsettled", command="export").refused(*options).log
    as_trained, as_written = (shlex.split(each) for each in re.findall(r"--config_overrides \S+", log))
    cli(folder, tmp_path / "trained", *as_trained, command="export").ok()
    cli(folder, tmp_path / "written", *as_written, command="export").ok()

    reference = np.load(folder / "reference.npz")
    trained, written = (load_pretrained(tmp_path / name, dtype="float32") for name in ("trained", "written"))
    np.testing.assert_allclose(trained(reference["input_ids"]), reference["logits"], atol=LOGITS_BOUND, rtol=0)
    assert np.abs(written(reference["input_ids"]) - reference["logits"]).max() > 1e-4
    assert options.items() <= json.loads((tmp_path / "written" / "config.json").read_text()).items()


def test_a_null_window_was_one_token_and_a_window_beyond_the_positions_is_no_matter(tmp_path):
    with pytest.raises(ModelError, match=r"sliding_window=1 .*sliding_window=null"):
        load_pretrained(with_options("families/mistral", tmp_path / "null", sliding_window=None))
    assert load_pretrained(with_options("families/mistral", tmp_path / "wide", sliding_window=64))


def test_resuming_needs_the_option_settled_too_and_then_keeps_it(cli, tmp_path, out):
    reference, flags = replay_flags("gpt2", tmp_path)
    flags += [RESUME, with_options("gpt2/step-10", tmp_path / "old", scale_attn_by_inverse_layer_idx=True)]
    cli(*flags).refused("scale_attn_by_inverse_layer_idx=false", "scale_attn_by_inverse_layer_idx=true")
    for stop in (11, 12):
        cli(*flags, "--config_overrides", "scale_attn_by_inverse_layer_idx=false", "--stop_steps", stop).ok()
    assert [each["train_loss"] for each in records(out)] == pytest.approx(reference["losses"][10:12], abs=2e-5)
    assert not load_pretrained(out / "checkpoint-12").config.scale_attn_by_inverse_layer_idx
