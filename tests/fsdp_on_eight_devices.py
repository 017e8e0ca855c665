"""Measurements for test_parallel.py, which need a process with eight devices."""

import dataclasses
import functools
import json
import resource
from unittest import mock

import jax
import numpy as np

import flax_clm
from flax_clm.distributed import sharding
from flax_clm.distributed.hardware import hardware_named
from flax_clm.models.decoder import Decoder
from flax_clm.models.families import decoder_config
from flax_clm.models.fresh import param_shapes
from flax_clm.ops import attention
from flax_clm.ops.attention import flash
from flax_clm.pretrained.config import build_config
from tests.helpers import random_ids, tiny_model

LAYOUT, TPU = sharding.Parallelism(fsdp=True), hardware_named("v5e-8")
TX = flax_clm.create_optimizer(flax_clm.TrainingArguments(output_dir="unused"), lambda _: 1e-3)
LLAMA_8B = {"model_type": "llama", "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}


def state_of(decoder, params):
    return flax_clm.TrainState.create(decoder=decoder, params=params, tx=TX, dropout_rng=np.zeros(2, np.uint32))


def share(state):
    leaves = jax.tree.leaves(state)
    return sum(leaf.addressable_data(0).nbytes for leaf in leaves) / sum(leaf.nbytes for leaf in leaves)


def main():
    model, ids, found = tiny_model("llama", noise=0.1), random_ids(2, 8, 1, 24), {}

    def step(decoder):
        state = LAYOUT.create(functools.partial(state_of, decoder), LAYOUT.place(model.params))
        start = share(state)
        state, metrics = LAYOUT.compile(flax_clm.train_step, True)(state, {"input_ids": LAYOUT.shard(ids)})
        return [metrics["loss"].item(), metrics["grad_norm"].item()], start, share(state)

    one = jax.jit(flax_clm.train_step, static_argnums=2)
    _, metrics = one(state_of(model.decoder, model.params), {"input_ids": ids.reshape(16, 24)}, None)
    found["one_device"] = [metrics["loss"].item(), metrics["grad_norm"].item()]
    found["fsdp"], found["share_at_the_start"], found["share_after_a_step"] = step(model.decoder)
    with mock.patch.object(sharding, "device_grid", lambda devices: np.reshape(devices, (2, 4))):
        found["two_slices"] = step(model.decoder.clone(gradient_checkpointing=True))[0]
    # Interpreted, splash attention can be held to float32's precision, for which a real TPU doesn't get it.
    with (
        mock.patch.object(attention, "splash_attention", functools.partial(attention.splash_attention, interpret=True)),
        mock.patch.object(attention, "_tpu_kernel", lambda *_: ("splash", "")),
    ):
        found["splash"] = step(model.decoder.clone(hardware=TPU))[0]

    dropping = tiny_model("llama", attention_dropout=0.3).decoder
    with mock.patch.object(flash, "flash_attention", functools.partial(flash.flash_attention, interpret=True)):
        found["dropout"] = [step(decoder)[0] for decoder in (dropping, dropping.clone(hardware=TPU))]

    sharded = dataclasses.replace(model, params=LAYOUT.place(model.params))
    found["generated"] = [flax_clm.generate_ids(each, [[1, 2, 3]], max_new_tokens=8) for each in (sharded, model)]

    decoder = Decoder(decoder_config(build_config(LLAMA_8B)), np.dtype("bfloat16"), True, TPU)
    shapes = jax.eval_shape(functools.partial(state_of, decoder), param_shapes(decoder.config))
    state = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=LAYOUT.sharding(x)), shapes)
    traced = LAYOUT.compile(flax_clm.train_step, True).trace(state, {"input_ids": LAYOUT.batch_like(1, 1, 2048)})
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    found["llama_has_splash"] = all(name in text for name in ("tpu_custom_call", "splash_mha_fwd", "splash_mha_dkv"))
    found["llama_parameters"] = sum(leaf.size for leaf in jax.tree.leaves(state.params))
    found["peak_gib"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(json.dumps(found))


if __name__ == "__main__":
    main()
