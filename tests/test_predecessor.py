import json

import numpy as np
import pytest
from flax import serialization

from tests.helpers import PREDECESSOR, flax_arrays, records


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
