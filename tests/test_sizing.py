import jax

from flax_clm import dry_run, sizing
from flax_clm.flags import parse_training_flags
from tests.helpers import run_script


def test_a_model_far_too_large_is_sized_without_being_allocated(flags, out):
    printed = (
        run_script(*flags, "--dry_run", "--config_overrides", "n_layer=1,n_embd=32768,n_head=64", devices=2).ok().out
    )
    assert "Steps: 6\nTokens: 768\n" in printed
    assert "with 145 GiB for weights and optimizer state" in printed  # 12 bytes for each of 12.9 billion parameters
    assert "It doesn't fit. It needs more devices" in printed
    assert not out.exists()


def test_the_flags_that_it_suggests_do_fit(flags, monkeypatch):
    def size_up(*more):
        return dry_run(*parse_training_flags(list(map(str, [*flags, "--per_device_train_batch_size", 64, *more]))))

    roomy = size_up()
    assert roomy.remedy is None
    assert str(roomy).endswith("It fits.")
    monkeypatch.setattr(sizing, "device_bytes", lambda: roomy.needed_bytes * 0.7)
    remedy = size_up().remedy
    assert f"--total_train_batch_size {64 * jax.device_count()}" in remedy
    assert str(size_up(*remedy.split())).endswith("It fits.")
