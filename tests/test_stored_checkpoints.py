"""What an earlier version has stored must go on opening."""

import shutil

import pytest

from tests.helpers import ROOT, records

STORED = ROOT / "tests" / "fixtures" / "format_1"


def test_a_run_in_format_1_goes_on_as_it_would_have(cli, flags, out):
    """It was stopped at step 3. The outer metrics.jsonl has the records that the same version made without a stop."""
    shutil.copytree(STORED / "run", out)
    flags += ["--config_overrides", "n_layer=1,n_embd=4,n_head=2,n_positions=16,attn_pdrop=0"]
    assert "Continuing from" in cli(*flags).ok().log
    wanted = [record["train_loss"] for record in records(STORED)]
    assert [record["train_loss"] for record in records(out)] == pytest.approx(wanted, abs=1e-5)
