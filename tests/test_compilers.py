"""The real training step, through the compilers of accelerators that this machine doesn't have.

Lowering needs nothing. Compiling needs the `cuda` or the `tpu` extra, and Mosaic's passes a download.
"""

import dataclasses
import functools
import importlib.util
import json
import os
import re
import subprocess
import sys

import jax
import numpy as np
import pytest

from flax_clm import DataTrainingArguments, ModelArguments, TrainingArguments
from flax_clm.arguments.resolved import Job, resolve
from flax_clm.commands.dry_run import AbstractStep, program_bytes
from flax_clm.distributed.compilers import absent_devices
from flax_clm.distributed.hardware import hardware_named
from flax_clm.models.families import FAMILIES
from flax_clm.ops import attention
from flax_clm.ops.attention.triton_flash import triton_attention
from flax_clm.ops.gpu.norm import triton_add_and_norm
from flax_clm.ops.gpu.softmax import triton_softmax_gradient
from flax_clm.ops.norm import Residual
from flax_clm.pretrained.config import build_config
from flax_clm.run.inputs import lora_of, model_of
from tests.helpers import ROOT, VARIANTS, run_script
from tests.triton_without_a_gpu import resources_of

needs_libtpu = pytest.mark.skipif(importlib.util.find_spec("libtpu") is None, reason="needs the tpu extra")

GPT_NEO_125M = {"model_type": "gpt_neo", "hidden_size": 768, "num_heads": 12, "num_layers": 12}
GPT_NEO_125M |= {"attention_types": [[["global", "local"], 6]]}


def small(variant, head_dim=64, **options):
    """With heads and rows of a real model's sizes, and a window that is shorter than the rows."""
    config = VARIANTS[variant] | {"num_attention_heads": 4, "hidden_size": 4 * head_dim}
    config |= {"max_position_embeddings": 2048}
    config |= {"head_dim": head_dim} if "head_dim" in config else {}
    return config | options


def step_of(config, hardware, *, length=256, is_packed=False, lora=False, dtype="auto", **flags):
    flags = {"per_device_train_batch_size": 2} | flags
    args = TrainingArguments(output_dir="unused", dry_run=True, hardware=hardware, **flags)
    model_args = ModelArguments(dtype=dtype, lora_rank=8 if lora else None)
    resolved = resolve(Job.DRY_RUN, model_args, DataTrainingArguments(), args)
    model = model_of(resolved, build_config(config))
    adapters = lora_of(resolved, model, None) if lora else None
    return AbstractStep(args, model.decoder, adapters, length, is_packed)


def lowered_for_tpu(config, hardware="v5e-1", **options):
    traced = dataclasses.replace(step_of(config, hardware, **options), devices=tuple(jax.devices()[:1])).trace()
    return traced.lower(lowering_platforms=("tpu",)).as_text()


def compiled_for(config, hardware, **options):
    step = step_of(config, hardware, **options)
    with absent_devices(step.decoder.hardware) as devices:
        return dataclasses.replace(step, devices=devices).compile()


def types_multiplied(program):
    """The element types of the operands of every product, in StableHLO or in a GPU's optimised program."""
    types = set()
    for line in re.findall(r"stablehlo\.dot_general .*", program):
        operands, result = line.rpartition(" : ")[2].split(" -> ")
        batch_axes = re.search(r"batching_dims = \[(.*?)\]", line)
        # Splash attention writes the sum of an elementwise product as one with batch axes alone.
        if not batch_axes or result.count("x") > len(batch_axes[1].split(",")):
            types |= set(re.findall(r"x(b?f\d+)>", operands))
    shapes = dict(re.findall(r"(%\S+) = (\w+)\[", program))
    for pair in re.findall(r"(?:custom-call(?=.*__cublas)| dot)\((%[^,]+), (%[^,)]+)", program):
        types |= {shapes[name] for name in pair}
    return types


@pytest.mark.parametrize(
    ("config", "options", "kernel"),
    [
        (small("gpt_neo"), {"is_packed": True}, "splash_mha"),
        (small("llama-3", 128), {"gradient_checkpointing": True, "optim": "muon"}, "splash_mha"),
        (small("gpt_neox"), {"lora": True}, "splash_mha"),
        (small("gpt2", attn_pdrop=0.1), {"is_packed": True, "gradient_accumulation_steps": 2}, "flash"),
        (small("bloom"), {"gradient_checkpointing": True}, "flash"),
    ],
)
def test_a_tpus_step_has_fused_attention_and_only_bfloat16_products(config, options, kernel):
    program = lowered_for_tpu(config, length=1152, **options)
    for part in ("fwd", "dq", "dkv"):
        assert f"{kernel}_{part}" in program
    assert "1152x1152xf32" not in program
    assert types_multiplied(program) == {"bf16"}


@pytest.mark.parametrize(("hardware", "options"), [("v3-8", {}), ("v5e-1", {"kernels": "plain", "length": 2304})])
def test_plain_kernels_have_no_pallas_and_only_bfloat16_products(hardware, options):
    program = lowered_for_tpu(small("gpt2", attn_pdrop=0.1, max_position_embeddings=4096), hardware, **options)
    assert "tpu_custom_call" not in program
    assert types_multiplied(program) == {"bf16"}


@pytest.fixture
def kernels_of(monkeypatch):
    """Lowers a step for a TPU, and gives the text of each of its Pallas kernels."""
    from jax._src import tpu_custom_call

    kernels, serialise = [], tpu_custom_call._lower_mosaic_module_to_asm

    def keeping(module, **options):
        kernels.append(module.operation.get_asm(print_generic_op_form=False))
        return serialise(module, **options)

    def lower(config, **options):
        jax.clear_caches()
        kernels.clear()
        lowered_for_tpu(config, **options)
        return list(dict.fromkeys(kernels))

    monkeypatch.setattr(tpu_custom_call, "_lower_mosaic_module_to_asm", keeping)
    return lower


def test_under_float32_no_product_on_a_tpu_is_rounded(kernels_of):
    products = [line for kernel in kernels_of(small("gpt_neox"), dtype="float32") for line in kernel.splitlines()]
    products = [line for line in products if "tpu.matmul" in line]
    assert len(products) == 9  # two forward, three for the queries' gradient and four for the keys' and values'
    assert all("contract_precision<fp32>" in line for line in products)
    outside = [
        line for line in lowered_for_tpu(small("gpt_neox"), dtype="float32").splitlines() if "dot_general" in line
    ]
    assert len(outside) > 20
    assert all("precision = [HIGHEST, HIGHEST]" in line for line in outside)


@pytest.mark.slow
@pytest.mark.skipif(jax.__version_info__ >= (0, 11), reason="jaxlib 0.8.0 can't parse what a later jax lowers")
def test_every_pallas_kernel_passes_mosaic_and_a_control_fails(kernels_of, tmp_path, monkeypatch):
    steps = {
        "gpt-neo-125m": (GPT_NEO_125M, {"length": 1024, "per_device_train_batch_size": 16}),
        "splash-packed-grouped": (small("llama-3", 128), {"is_packed": True, "length": 1152}),
        "splash-softcap-window": (small("gemma2", 256), {"length": 200}),
        "flash-dropout": (small("gpt2", attn_pdrop=0.1), {"length": 1024}),
        "flash-alibi-packed": (small("bloom", 80), {"is_packed": True, "length": 384}),
        "flash-float32": (small("gemma2", 128), {"dtype": "float32", "length": 100}),
    }
    kernels = {name: kernels_of(config, **options) for name, (config, options) in steps.items()}
    monkeypatch.setattr(attention, "_tpu_kernel", lambda *_: ("flash", "a TPU has no float16"))
    kernels["control"] = kernels_of(small("gpt2"), dtype="float16")
    (tmp_path / "kernels").mkdir()
    for name, texts in kernels.items():
        assert len(texts) >= 3, name
        for number, text in enumerate(texts):
            (tmp_path / "kernels" / f"{name}-{number}").write_text(text)

    install = ["pip", "install", "--quiet", "--no-deps", "--target", tmp_path / "old", "jax==0.8.0", "jaxlib==0.8.0"]
    subprocess.run([sys.executable, "-m", *install], check=True)
    command = [sys.executable, ROOT / "tests" / "mosaic_passes.py", tmp_path / "kernels"]
    errors = json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(tmp_path / "old")}))
    assert len(errors) == 3 * sum(map(len, kernels.values()))
    assert {case: error for case, error in errors.items() if error and not case.startswith("control")} == {}
    assert all(error for case, error in errors.items() if case.startswith("control"))


@pytest.mark.cuda
@pytest.mark.parametrize("family", sorted(FAMILIES))
@pytest.mark.parametrize(
    "options", [{}, {"is_packed": True, "lora": True, "optim": "muon"}], ids=["full", "packed-lora-muon"]
)
def test_every_family_compiles_for_an_h100_with_only_bfloat16_products(family, options):
    program = compiled_for(small(family), "h100", **options).as_text()
    takes_cudnn = not options and family not in ("bloom", "gemma2")  # it has no ALiBi and no soft cap
    assert ("__cudnn$fmha" in program) == takes_cudnn
    assert ("attention_dkv/triton_kernel_call" in program) != takes_cudnn
    for kernel in ("norm_forward", "norm_backward", "cross_entropy"):
        assert f"{kernel}/triton_kernel_call" in program
    assert types_multiplied(program) == {"bf16"}


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("config", "options"),
    [
        (small("llama-3"), {"is_packed": True, "optim": "muon", "gradient_checkpointing": True}),
        (small("gpt2", attn_pdrop=0.1), {"lora": True, "gradient_accumulation_steps": 2}),
    ],
)
def test_fsdp_compiles_for_eight_h100s(config, options):
    program = compiled_for(config, "8xh100", fsdp=True, **options).as_text()
    assert "num_partitions=8" in program
    assert "all-gather" in program
    assert types_multiplied(program) == {"bf16"}


@pytest.mark.cuda
@pytest.mark.parametrize(("hardware", "is_fused"), [("t4", False), ("l4", True), ("16xa100", True), ("b200", True)])
def test_other_gpus_compile(hardware, is_fused):
    assert ("__cudnn$fmha" in compiled_for(small("mistral", 128), hardware).as_text()) == is_fused
    assert ("attention_dkv" in compiled_for(small("bloom", 128), hardware).as_text()) == is_fused


SHARED_KIB = {"a100": 163, "l4": 99, "h100": 227}  # that one block may have


def assert_fits(resources, gpu, count):
    assert len(resources) == count
    assert [each for each in resources if each.spilled_bytes or each.shared_bytes > SHARED_KIB[gpu] * 1024] == []


def with_gradients(function):
    def both(*inputs):
        outputs, pull_back = jax.vjp(function, *inputs)
        return pull_back(outputs)

    return both


@pytest.mark.cuda
@pytest.mark.parametrize("gpu", SHARED_KIB)
@pytest.mark.parametrize(
    ("head_dim", "group", "options", "is_packed"),
    [
        (64, 1, {"dropout": 0.1}, False),
        (64, 4, {"dropout": 0.1}, True),
        (80, 1, {"alibi": True}, True),
        (128, 2, {}, True),
        (256, 2, {"softcap": 50.0, "window": 512}, False),
    ],
)
def test_triton_attention_fits_each_gpu_without_spilling(gpu, head_dim, group, options, is_packed):
    spec = attention.AttentionSpec(0.1, **options)
    q, k = (jax.ShapeDtypeStruct((2, 2048, heads, head_dim), "bfloat16") for heads in (4 * group, 4))
    positions = np.zeros((2, 2048), np.int32) if is_packed else None
    keys = np.zeros((2, 4 * group, 2), np.uint32) if spec.dropout else None
    form = functools.partial(triton_attention, spec=spec, hardware=hardware_named(gpu), positions=positions, keys=keys)
    assert_fits(resources_of(with_gradients(form), q, k, k), gpu, 3)


@pytest.mark.cuda
@pytest.mark.parametrize("gpu", SHARED_KIB)
@pytest.mark.parametrize(("width", "has_bias"), [(768, True), (4096, True), (8192, False)])
def test_the_triton_norm_and_softmax_fit_each_gpu_without_spilling(gpu, width, has_bias):
    def form(x, scale):
        residual = Residual(x, x, np.zeros((2, 2), np.uint32) if has_bias else None)
        return triton_add_and_norm(residual, scale, scale if has_bias else None, 1e-5, 0.1, hardware_named(gpu))

    def softmax(logits):
        given = (np.zeros(64, np.int32), np.ones((64, 1), np.float32), 32 * width - 5, None if has_bias else 30.0)
        return triton_softmax_gradient(logits, *given, hardware_named(gpu))

    x, logits = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in [(2, 2048, width), (64, 32 * width)])
    assert_fits(resources_of(with_gradients(form), x, np.ones(width, np.float32)), gpu, 2)
    assert_fits(resources_of(softmax, logits), gpu, 1)


@pytest.mark.cuda
def test_gpt_neo_125m_fits_an_h100_with_fused_attention(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(GPT_NEO_125M))
    flags = ["--config_name", tmp_path, "--per_device_train_batch_size", 16, "--block_size", 1024]
    outcome = run_script(*flags, "--dry_run", "--hardware", "h100").ok()
    assert "Attention: cudnn" in outcome.log
    needed = re.search(r"Memory per device: ([\d.]+) GiB of 59.3 GiB, with 1.4 GiB", outcome.out)
    assert 3 < float(needed[1]) < 10  # plain attention's weights alone would take 9 GiB
    assert outcome.out.endswith("It fits.\n")


@needs_libtpu
@pytest.mark.parametrize("hardware", ["v4-8", "v5e-8", "v6e-8"])
@pytest.mark.parametrize(("config", "fsdp"), [(small("llama-3", 128), True), (small("gpt2", attn_pdrop=0.1), False)])
def test_the_step_compiles_for_a_tpu(hardware, config, fsdp):
    compiled = compiled_for(config, hardware, length=1024, is_packed=True, fsdp=fsdp)
    assert "tpu_custom_call" in compiled.as_text()
    assert 0 < program_bytes(compiled) < 2**30
