"""The comparison of each fused kernel with its plain form. A CPU stands in for a GPU, with JAX's model of cuDNN."""

import dataclasses
import functools
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

from flax_clm.commands import check
from flax_clm.distributed import hosts, sharding
from flax_clm.distributed.hardware import CPU, hardware_named
from flax_clm.ops import attention, comparison, loss
from flax_clm.ops.attention import AttentionSpec
from flax_clm.ops.gpu import norm as gpu_norm
from flax_clm.run.kernels import AttentionUse, collective_check_kernels
from tests.helpers import NO_DROPOUT, ROOT, records, tiny_model

H100 = hardware_named("h100")
RIGHT = functools.partial(attention.cudnn_attention, implementation="xla")


def raising(*_, **__):
    raise NotImplementedError("no plan for this graph")


def wrong_scale(q, k, v, spec, positions):
    return RIGHT(q, k, v, dataclasses.replace(spec, scale=1.3 * spec.scale), positions=positions)


def wrong_window(q, k, v, spec, positions):
    return RIGHT(q, k, v, dataclasses.replace(spec, window=spec.window + 1), positions=positions)


def unpacked(q, k, v, spec, positions):
    return RIGHT(q, k, v, spec)


def one_wrong_gradient(q, k, v, spec, positions):
    return RIGHT(q, k, v.at[1, 7].set(jax.lax.stop_gradient(v[1, 7])), spec, positions=positions)


@pytest.fixture
def use_as_cudnn(monkeypatch, without_triton):
    def use(kernel):
        attention.attention.clear_cache()
        monkeypatch.setattr(attention, "cudnn_attention", kernel)

    yield use
    attention.attention.clear_cache()


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (RIGHT, None),
        (wrong_window, "differs"),
        (unpacked, "differs"),
        (one_wrong_gradient, "gradient by v differs"),
        (lambda *given, **options: RIGHT(*given, **options).at[0, 3].add(np.nan), "output differs"),
    ],
)
def test_the_comparison_finds_small_faults_and_no_others(use_as_cudnn, kernel, words):
    use_as_cudnn(kernel)
    shape = {"head_dim": 16, "group": 2, "length": 96, "is_packed": True}
    fault = comparison.attention_fault("cudnn", AttentionSpec(1.0, window=40), H100, np.dtype("bfloat16"), **shape)
    assert fault is None if words is None else words in fault


@pytest.fixture
def on_a_gpu(flags, monkeypatch):
    hardware = dataclasses.replace(H100, count=jax.device_count())
    monkeypatch.setattr(sharding, "local_hardware", lambda: hardware)
    flags += [*NO_DROPOUT, "--max_steps", 3, "--save_steps", 3, "--report_to", "none"]


def losses(folder):
    return [record["train_loss"] for record in records(folder, "train_loss")]


def test_a_run_whose_kernels_raise_or_are_wrong_has_the_plain_kernels_losses(
    cli, flags, on_a_gpu, use_as_cudnn, monkeypatch, tmp_path
):
    use_as_cudnn(raising)
    log = cli(*flags, "--kernels", "plain", "--output_dir", tmp_path / "plain").ok().log
    assert "Attention: plain, since --kernels plain" in log
    assert "Warning" not in log

    def doubled_loss(*given, right=loss.fused_loss, **options):
        return 2 * right(*given, **options)

    for module in (loss, comparison):
        monkeypatch.setattr(module, "fused_loss", doubled_loss)
    for kernel, cause in [(raising, "no plan for this graph"), (wrong_scale, "differs from the plain form's by")]:
        use_as_cudnn(kernel)
        log = cli(*flags, "--output_dir", tmp_path / kernel.__name__).ok().log
        of_attention, of_the_loss = [line for line in log.splitlines() if line.startswith("Warning")]
        assert "cuDNN attention" in of_attention
        assert cause in of_attention
        assert "the fused loss" in of_the_loss
        assert losses(tmp_path / kernel.__name__) == losses(tmp_path / "plain")


def test_a_failure_that_only_the_whole_step_meets_names_the_flag(cli, flags, on_a_gpu, use_as_cudnn):
    use_as_cudnn(lambda q, *rest, **options: (raising if len(q) == 4 else RIGHT)(q, *rest, **options))
    outcome = cli(*flags).refused("no plan for this graph", "--kernels plain")
    assert "Attention: cudnn" in outcome.log


def test_a_kernel_that_fails_on_another_host_is_off_on_this_one(use_as_cudnn, monkeypatch, caplog):
    use_as_cudnn(RIGHT)
    monkeypatch.setattr(hosts, "are_several", lambda: True)
    monkeypatch.setattr(hosts, "collective_exchange", lambda own: [own, [("cudnn", "it fails")]])
    decoder = tiny_model("llama", "bfloat16").decoder.clone(hardware=H100)
    assert decoder.attention_kernel(training=False)[0] == "cudnn"
    assert collective_check_kernels(decoder, [AttentionUse(False, False, 16)]).attention_kernel(False)[0] == "plain"
    assert "on host 1 it fails" in caplog.text


def test_deterministic_runs_avoid_cudnn(cli, flags, on_a_gpu, without_triton, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_exclude_nondeterministic_ops=true")
    log = cli(*flags, "--deterministic", "--dry_run").ok().log
    assert "Attention: plain, since jax-triton isn't installed and cuDNN attention isn't deterministic" in log


def test_triton_kernels_that_fail_give_way_to_others_which_are_checked_too(monkeypatch, caplog):
    monkeypatch.setattr("flax_clm.ops.gpu.launch.triton_call", raising)
    monkeypatch.setattr(attention, "cudnn_attention", wrong_scale)
    jax.clear_caches()
    decoder = tiny_model("llama", "bfloat16").decoder.clone(hardware=H100)
    checked = collective_check_kernels(decoder, [AttentionUse(True, True, 16)])
    jax.clear_caches()
    assert checked.switched_off.keys() == {"triton", "cudnn", "norm", "softmax"}
    assert checked.attention_kernel(training=True)[0] == "plain"
    assert not checked.triton_kernels
    assert caplog.text.count("no plan for this graph") == 3


def test_the_norms_comparison_finds_a_fault_that_only_the_first_layer_meets(interpreted_triton, monkeypatch):
    def wrong_without_an_update(residual, scale, *rest, right=gpu_norm.triton_add_and_norm):
        return right(residual, 1.1 * scale if residual.update is None else scale, *rest)

    monkeypatch.setattr(comparison, "_NORM_ELEMENTS", 2**6)
    monkeypatch.setattr(gpu_norm, "triton_add_and_norm", wrong_without_an_update)
    assert "alone differs" in comparison.norm_fault(H100, np.dtype("float16"), width=24, has_bias=False, rate=0.0)


def test_right_triton_kernels_pass_their_check(interpreted_triton, monkeypatch):
    monkeypatch.setattr(comparison, "_NORM_ELEMENTS", 2**10)
    monkeypatch.setattr("flax_clm.ops.gpu.softmax._WARPS", 2)
    decoder = tiny_model("gpt2", "float16", attn_pdrop=0.1, resid_pdrop=0.1).decoder.clone(hardware=H100)
    checked = collective_check_kernels(decoder, [AttentionUse(True, True, 40)])
    assert (checked.attention_kernel(True)[0], checked.triton_kernels) == ("triton", {"norm", "softmax"})


@pytest.mark.skipif(sharding.local_hardware().is_cpu, reason="needs a TPU or a GPU")
def test_every_kernel_of_this_accelerator_agrees_with_its_plain_form():
    assert [str(each) for each in check.kernel_findings(sharding.local_hardware()) if each.has_failed] == []


@pytest.mark.slow
def test_check_passes_on_two_devices():
    command = [sys.executable, "-c", "import sys; from flax_clm.cli import main; sys.exit(main(['check']))"]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    report = subprocess.check_output(command, env=environment, cwd=ROOT, text=True)
    assert "Devices: 2 x cpu" in report
    assert f"jax {jax.__version__}" in report
    assert "ok      stopping and resuming, data-parallel: the same losses" in report
    assert "ok      stopping and resuming, with --fsdp" in report
    assert "tokens/s, MFU" in report
    assert report.count("agrees with the plain form") == 9


def test_check_reports_each_failure_and_exits_with_1(cli, monkeypatch):
    monkeypatch.setattr(check, "local_hardware", lambda: CPU)
    monkeypatch.setattr(check, "measured_tflops", lambda _: 1.0)
    monkeypatch.setattr(check, "attention_fault", lambda _, spec, *__, **___: "it is wrong" if spec.dropout else None)
    monkeypatch.setattr(check, "train", raising)
    report = cli(command="check").refused("check failed").out
    assert "FAILED  tiled attention (dropout): it is wrong" in report
    assert "FAILED  training: NotImplementedError: no plan" in report
    assert "2 of the checks failed" in report
