"""The time of a training step on an H100, estimated from the compiled program on a machine with no GPU.

    python benchmarks/estimate.py gpt2 gpt2-dropout gpt_neo llama
    python benchmarks/estimate.py gpt2 --kernels 15 --flags optim=muon gradient_checkpointing=true

It needs the cuda extra. XLA compiles flax_clm's real step, and each kernel of the result is given the time that its
FLOPs or its bytes take at rates measured on an H100. docs/speed.md says what that leaves out.
"""

import argparse
import json
import math
import os
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from workloads import WORKLOADS, Workload

# From a profile of GPT-2's step on an H100 80GB.
_FLOPS = {"narrow product": 750e12, "float32 product": 50e12, "attention": 235e12}
_ATTENTION_PRODUCTS = {"attention_forward": 2, "attention_dq": 3, "attention_dkv": 4}
_BYTES_A_SECOND = 2.7e12
_LAUNCH_SECONDS = 2e-6

_WITHOUT_A_KERNEL = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier", "partition-id"}
_COLLECTIVES = ("all-", "reduce-scatter", "collective-", "async-")
_READ_ONLY_THEIR_RESULT = ("slice", "dynamic-slice", "gather")
_UPDATE_OPERAND = {"dynamic-update-slice": 1, "scatter": 2}  # these write into their first operand


class Array(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> float:
        bits = re.search(r"\d+", self.dtype)
        return math.prod(self.shape) * (int(bits[0]) if bits else 8) / 8


class Instruction(NamedTuple):
    name: str
    results: list[Array]
    opcode: str
    operands: list["Instruction"]
    attributes: str

    @property
    def nbytes(self) -> float:
        return sum(array.nbytes for array in self.results)

    def attribute(self, pattern: str) -> str | None:
        found = re.search(pattern, self.attributes)
        return found and found[1]


class Kernel(NamedTuple):
    kind: str
    label: str
    seconds: float


Program = dict[str, list[Instruction]]  # by the name of each computation


def parse(text: str) -> Program:
    program: Program = {}
    for header, body in re.findall(r"^(ENTRY|%\S+) [^\n]*\{\n(.*?)^\}", text, re.MULTILINE | re.DOTALL):
        known: dict[str, Instruction] = {}
        for name, types, opcode, rest in re.findall(r"(%\S+) = (.*?) ([a-z][\w-]*)\((.*)", body):
            arrays = re.findall(r"(\w+)\[([\d,]*)\]", types)
            results = [Array(dtype, tuple(json.loads(f"[{sizes}]"))) for dtype, sizes in arrays]
            inside, _, attributes = rest.partition(")")
            operands = [known[each] for each in re.findall(r"%[\w.-]+", inside)]
            known[name] = Instruction(name, results, opcode, operands, attributes)
        program[header] = list(known.values())
    return program


def kernels(program: Program, unknown_trips: int = 1, computation: str = "ENTRY") -> Iterator[Kernel]:
    """A loop whose length the compiler doesn't know, such as that over micro-batches, runs `unknown_trips` times."""
    for instruction in program[computation]:
        opcode = instruction.opcode
        if opcode in _WITHOUT_A_KERNEL or opcode.startswith(_COLLECTIVES):
            continue
        if opcode in ("while", "call"):
            known_trips = instruction.attribute(r'"known_trip_count":\{"n":"(\d+)"')
            trips = 1 if opcode == "call" else int(known_trips or unknown_trips)
            for kernel in kernels(program, unknown_trips, instruction.attribute(r"(?:body|to_apply)=(%[\w.-]+)")):
                yield kernel._replace(seconds=trips * kernel.seconds)
            continue
        kind, seconds = _cost(instruction, program)
        source = re.sub(r"layer_\d+", "layer", instruction.attribute(r'op_name="(.*?)"') or instruction.name)
        shapes = " ".join(f"{array.dtype}{list(array.shape)}" for array in instruction.results[:2])
        yield Kernel(kind, f"{source[-60:]} {shapes}", seconds + _LAUNCH_SECONDS)


def _cost(instruction: Instruction, program: Program) -> tuple[str, float]:
    target = instruction.attribute(r'custom_call_target="(.*?)"') or ""
    read = sum(operand.nbytes for operand in instruction.operands)
    if target.startswith("__cublas"):
        left, result = instruction.operands[0].results[0], instruction.results[0]
        axes = json.loads(instruction.attribute(r'"lhs_contracting_dimensions":(\[.*?\])'))
        flops = 2 * math.prod(result.shape) * math.prod(left.shape[int(axis)] for axis in axes)
        rate = _FLOPS["float32 product" if left.dtype == "f32" else "narrow product"]
        return "products", max(flops / rate, (read + result.nbytes) / _BYTES_A_SECOND)
    if target.startswith("__cudnn$fmha"):
        q, k = (operand.results[0] for operand in instruction.operands[:2])
        products = 5 if "Backward" in target else 2
        visible = 0.5 if "CAUSAL" in instruction.attributes else 1
        return "attention", products * visible * 2 * math.prod(q.shape) * k.shape[1] / _FLOPS["attention"]
    if kernel := instruction.attribute(r"(\w+)/triton_kernel_call"):
        return _triton_cost(kernel, instruction)
    if instruction.opcode == "fusion":
        body = program[instruction.attribute(r"calls=(%[\w.-]+)")]
        read = sum(_bytes_taken(each, body) for each in body if each.opcode == "parameter")
    kind = "unknown kernels" if instruction.opcode in ("custom-call", "conditional") else "memory-bound"
    return kind, max(read + instruction.nbytes, 0) / _BYTES_A_SECOND


def _triton_cost(kernel: str, instruction: Instruction) -> tuple[str, float]:
    if kernel not in _ATTENTION_PRODUCTS:
        moved = instruction.nbytes + sum(operand.nbytes for operand in instruction.operands)
        return "memory-bound", moved / _BYTES_A_SECOND
    like_q = instruction.results[0] if kernel == "attention_forward" else instruction.operands[4].results[0]
    flops = _ATTENTION_PRODUCTS[kernel] * math.prod(like_q.shape) * like_q.shape[1]
    return "attention", flops / _FLOPS["attention"]


def _bytes_taken(value: Instruction, body: list[Instruction]) -> float:
    """What a fusion reads of `value`. It is negative for an array updated in place, most of which isn't written."""
    taken = 0.0
    for user in body:
        for position in (at for at, operand in enumerate(user.operands) if operand is value):
            if user.opcode == "bitcast" and user is not body[-1]:
                taken += _bytes_taken(user, body)
            elif position == 0 and user.opcode in _READ_ONLY_THEIR_RESULT:
                taken += user.nbytes
            elif position == 0 and user.opcode in _UPDATE_OPERAND:
                taken += user.operands[_UPDATE_OPERAND[user.opcode]].nbytes - user.nbytes
            else:
                taken += value.nbytes
    return min(taken, value.nbytes)


def estimate(workload: Workload, flags: dict) -> tuple[list[Kernel], float]:
    """The kernels of one update, and the GiB that it needs."""
    from flax_clm import DataTrainingArguments, ModelArguments, TrainingArguments
    from flax_clm.arguments.resolved import Job, resolve
    from flax_clm.commands.dry_run import AbstractStep, program_bytes
    from flax_clm.distributed.compilers import absent_devices
    from flax_clm.pretrained.config import build_config
    from flax_clm.run.inputs import lora_of, model_of

    flags = {"hardware": "h100", "per_device_train_batch_size": workload.rows} | flags
    args = TrainingArguments(output_dir="unused", dry_run=True, **flags)
    resolved = resolve(Job.DRY_RUN, ModelArguments(lora_rank=workload.lora_rank), DataTrainingArguments(), args)
    model = model_of(resolved, build_config(workload.config))
    lora = lora_of(resolved, model, None) if workload.lora_rank else None
    with absent_devices(model.decoder.hardware) as devices:
        compiled = AbstractStep(args, model.decoder, lora, workload.block_size, workload.is_packed, devices).compile()
    return list(kernels(parse(compiled.as_text()), args.gradient_accumulation_steps)), program_bytes(compiled) / 2**30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS, metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--kernels", type=int, default=0, metavar="N", help="list the costliest other kernels")
    parser.add_argument("--flags", nargs="+", default=[], metavar="NAME=VALUE", help="of TrainingArguments")
    args = parser.parse_args()
    os.environ.update(JAX_PLATFORMS="cpu", TRANSFORMERS_VERBOSITY="error")
    from flax_clm.pretrained.config import parse_overrides

    kinds = ("products", "attention", "memory-bound", "unknown kernels")
    print(f"| Workload | Estimated ms | {' | '.join(kinds)} | Compiled GiB |\n{'|---' * 7}|")
    for name in args.workloads:
        found, gib = estimate(WORKLOADS[name], parse_overrides(",".join(args.flags)))
        by_kind, by_label = Counter(), Counter()
        for kind, label, seconds in found:
            by_kind[kind] += seconds * 1e3
            if kind not in ("products", "attention"):
                by_label[label] += seconds * 1e3
        cells = [by_kind.total(), *(by_kind[kind] for kind in kinds), gib]
        print(f"| {name} | {' | '.join(f'{cell:.1f}' for cell in cells)} |", flush=True)
        for label, milliseconds in by_label.most_common(args.kernels):
            print(f"    {milliseconds:5.2f} ms  {label}")


if __name__ == "__main__":
    main()
