"""Two stand-ins for `launch.triton_call`: one runs a kernel in Triton's interpreter, and one only compiles it.

The interpreter's products are wrong in bfloat16, so tests that run kernels use float32 and float16.
"""

import re
import subprocess
import tempfile
import threading
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter

_one_at_a_time = threading.Lock()  # the interpreter keeps its state in globals
_TYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "int32": "i32", "uint32": "u32"}


def _patch_tensors(tensor, scope, original=interpreter._patch_lang_tensor):
    """Its own `__index__` calls `int` on an array of one element, which NumPy 2.4 refuses."""
    original(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())


def _call_interpreted(function, *arguments, **options):
    return interpreter.InterpretedFunction(function.fn)(*arguments, **options)


def interpret(*inputs, kernel, out_shape, grid, compute_capability, input_output_aliases=(), **constants):
    """It works inside any JAX program. Outputs start as NaN, so that an element that isn't written shows."""
    import torch

    def run(*arrays):
        tensors = [torch.from_numpy(np.array(each)) for each in arrays]
        outputs = [torch.from_numpy(np.full(each.shape, np.nan, each.dtype)) for each in out_shape]
        for source, result in dict(input_output_aliases).items():
            outputs[result] = tensors[source]
        with (
            _one_at_a_time,
            np.errstate(all="ignore"),
            mock.patch.object(interpreter, "_patch_lang_tensor", _patch_tensors),
            mock.patch.object(triton.JITFunction, "__call__", _call_interpreted),
        ):
            interpreter.InterpretedFunction(kernel.fn)[grid](*tensors, *outputs, **constants)
        return [each.numpy() for each in outputs]

    return jax.pure_callback(run, [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in out_shape], *inputs)


class Resources(NamedTuple):
    kernel: str
    registers: int
    spilled_bytes: int
    shared_bytes: int


def resources_of(function, *arguments):
    """What each kernel that `function` launches needs of its GPU."""
    found = []

    def compile_only(*inputs, kernel, out_shape, grid, compute_capability, input_output_aliases=(), **constants):
        options = {name: constants.pop(name) for name in ("num_warps", "num_stages") if name in constants}
        pointers = [f"*{_TYPES[each.dtype.name]}" for each in (*inputs, *out_shape)]
        signature = dict(zip(kernel.arg_names, pointers, strict=False)) | dict.fromkeys(constants, "constexpr")
        aligned = {(at,): [["tt.divisibility", 16]] for at in range(len(pointers))}
        source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
        compiled = triton.compile(source, GPUTarget("cuda", compute_capability, 32), options)
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(compiled.asm["cubin"])
            file.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
        found.append(Resources(kernel.__name__, registers, stack, compiled.metadata.shared))
        return [jax.numpy.zeros(each.shape, each.dtype) for each in out_shape]

    with mock.patch("flax_clm.ops.gpu.launch.triton_call", compile_only):
        jax.eval_shape(function, *arguments)
    return found
