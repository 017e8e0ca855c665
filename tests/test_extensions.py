"""An objective, an optimizer, a choice of weights and callbacks of the user's own, passed to `train()`."""

import functools
import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.traverse_util import flatten_dict

import flax_clm
from flax_clm.arguments.command_line import parse_training_flags
from flax_clm.commands.dry_run import program_bytes
from flax_clm.models.fresh import param_shapes
from flax_clm.models.weights import spec_of
from flax_clm.objectives import MicroBatch
from flax_clm.train_state import state_shapes
from tests.helpers import NO_DROPOUT, ROOT, VARIANTS, assert_same_run, checkpoint_steps, random_ids, records, tiny_model


def z_loss(model, batch, rng, strength=0.1):
    losses, log_z = model.token_losses(model.hidden_states(batch, rng), batch.targets)
    penalty = jnp.sum(log_z**2)
    return losses.sum() + strength * penalty, batch.is_target.sum(), {"z": penalty}


def weighted(model, batch, rng):
    weights = jnp.where(batch.targets % 2 == 0, 3.0, 0.5) * batch.is_target
    return model.cross_entropy(model.hidden_states(batch, rng), batch.targets, weights), weights.sum(), {}


def plain_z_loss(logits, targets):
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
    return jnp.mean(losses + 0.1 * jax.nn.logsumexp(logits, axis=-1) ** 2)


def plain_weighted(logits, targets):
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
    return jnp.average(losses, weights=jnp.where(targets % 2 == 0, 3.0, 0.5))


def is_no_embedding(weight):
    return weight.role != "embedding"


def train(flags, *more, **extensions):
    return flax_clm.train(*parse_training_flags([str(flag) for flag in (*flags, *more)]), **extensions)


@pytest.mark.parametrize(
    ("variant", "objective", "plain"),
    [("gemma2", z_loss, plain_z_loss), ("gptj", z_loss, plain_z_loss), ("llama", weighted, plain_weighted)],
)
def test_an_objective_over_micro_batches_has_the_gradient_of_its_plain_form(variant, objective, plain):
    model, ids = tiny_model(variant, noise=0.1), random_ids(6, 16)
    state = flax_clm.TrainState.create(
        decoder=model.decoder, params=model.params, tx=optax.sgd(1.0), dropout_rng=jax.random.key(0)
    )
    step = jax.jit(functools.partial(flax_clm.train_step, axis_name=None, objective=objective))
    updated, metrics = step(state, {"input_ids": ids.reshape(3, 2, 16)})

    def plain_loss(params):
        return plain(model.decoder.apply({"params": params}, ids)[:, :-1], ids[:, 1:])

    loss, grads = jax.jit(jax.value_and_grad(plain_loss))(model.params)
    assert metrics["loss"] == pytest.approx(float(loss), rel=1e-5)
    wanted = optax.tree.sub(model.params, grads)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), updated.params, wanted)


@pytest.mark.parametrize("objective", [z_loss, weighted])
def test_an_objective_never_holds_all_the_logits(objective):
    decoder = tiny_model("llama", num_hidden_layers=1, vocab_size=50_000).decoder
    batch = {"input_ids": jax.ShapeDtypeStruct((256, 64), np.int32)}
    step = jax.jit(functools.partial(flax_clm.train_step, axis_name=None, objective=objective))
    compiled = step.lower(state_shapes(decoder, optax.sgd(1.0), None), batch).compile()
    assert program_bytes(compiled) < 256 * 64 * 50_000 * 4 / 8


ALL_THREE = {"objective": z_loss, "optimizer": optax.lion, "trainable": is_no_embedding}


def test_a_run_with_all_three_resumes_bit_for_bit(flags, tmp_path, out):
    train(flags, "--output_dir", tmp_path / "unbroken", **ALL_THREE)
    train(flags, "--stop_steps", 3, **ALL_THREE)
    history = train(flags, **ALL_THREE).history
    assert_same_run(out, tmp_path / "unbroken")
    assert history[0]["train_objective_z"] == pytest.approx(np.log(512) ** 2, rel=0.01)


SHARDED = """
import json, sys, jax, flax_clm
from tests.test_extensions import ALL_THREE, train
result = train(sys.argv[1:], **ALL_THREE)
zeros = jax.tree.map(lambda leaf: jax.device_put(leaf * 0, leaf.sharding), result.state)
restored, _ = flax_clm.restore_checkpoint(f"{sys.argv[-1]}/checkpoint-6", zeros)
pairs = list(zip(jax.tree.leaves(restored), jax.tree.leaves(result.state)))
assert all(got.sharding == wanted.sharding and (got == wanted).all() for got, wanted in pairs)
print(json.dumps(max(len({str(shard.index) for shard in got.addressable_shards}) for got, _ in pairs)))
"""


def test_all_three_work_under_fsdp_and_a_restored_state_stays_sharded(flags, tmp_path, out):
    flags += [*NO_DROPOUT, "--total_train_batch_size", 4, "--per_device_train_batch_size", 1]
    train(flags, **ALL_THREE)
    command = [sys.executable, "-c", SHARDED, *map(str, flags), "--fsdp", "--output_dir", tmp_path / "sharded"]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    assert json.loads(subprocess.check_output(command, env=environment, cwd=ROOT)) == 2
    sharded, whole = ([each["train_loss"] for each in records(folder)] for folder in (tmp_path / "sharded", out))
    assert sharded == pytest.approx(whole, rel=1e-4)


@pytest.mark.parametrize(
    ("changed", "words"),
    [
        ({"objective": functools.partial(z_loss, strength=0.2)}, "the objective differs"),
        ({"objective": flax_clm.language_modelling}, "the objective differs"),
        ({"optimizer": functools.partial(optax.lion, b1=0.8)}, "the optimizer differs"),
        ({"trainable": lambda weight: weight.role == "matrix"}, "trainable weights differs"),
    ],
)
def test_a_run_does_not_go_on_with_another_one(flags, changed, words):
    train(flags, "--stop_steps", 1, **ALL_THREE)
    with pytest.raises(flax_clm.CheckpointError, match=words):
        train(flags, **ALL_THREE | changed)


def distilling(teacher):
    teacher = flax_clm.BoundModel(teacher.decoder, teacher.params)
    teach = jax.jit(lambda batch: teacher.logits(teacher.hidden_states(batch)))

    def objective(model, batch, rng):
        losses = optax.softmax_cross_entropy(
            model.logits(model.hidden_states(batch, rng)), jax.nn.softmax(teach(batch))
        )
        return losses.sum(where=batch.is_target), batch.is_target.sum(), {"constant": 0.5}

    return objective


def test_another_teacher_inside_a_jitted_function_is_another_objective(flags):
    teacher, other = (tiny_model("llama", noise=noise, vocab_size=512, num_hidden_layers=1) for noise in (0.1, 0.2))
    train(flags, "--stop_steps", 1, objective=distilling(teacher))
    with pytest.raises(flax_clm.CheckpointError, match="the objective differs"):
        train(flags, objective=distilling(other))
    assert train(flags, "--stop_steps", 2, objective=distilling(teacher)).state.step == 2


def test_the_logits_of_packed_rows_are_those_of_each_example_alone():
    model, ids = tiny_model("gemma2", noise=0.1), random_ids(2, 8)
    bound = flax_clm.BoundModel(model.decoder, model.params)
    packed = MicroBatch(ids.reshape(1, 16), None, np.tile(np.arange(8), (1, 2)))
    np.testing.assert_allclose(bound.logits(bound.hidden_states(packed)).reshape(2, 8, -1), model(ids), atol=1e-5)


def test_an_optimizer_with_a_random_key_saves_and_resumes(flags, tmp_path, out):
    noisy = functools.partial(optax.noisy_sgd, key=jax.random.key(0))
    train(flags, "--output_dir", tmp_path / "unbroken", optimizer=noisy)
    train(flags, "--stop_steps", 3, optimizer=noisy)
    train(flags, optimizer=noisy)
    assert_same_run(out, tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("optimizer", "counts"),
    [(optax.inject_hyperparams(optax.sgd), [5]), (lambda rate: optax.MultiSteps(optax.sgd(rate), 2), [2])],
)
def test_a_skipped_step_moves_a_wrapped_schedule_as_any_other_step_would(optimizer, counts):
    model, ids = tiny_model("llama", num_hidden_layers=1), random_ids(1, 8)
    state = flax_clm.TrainState.create(
        decoder=model.decoder, params=model.params, tx=optimizer(lambda _: 0.1), dropout_rng=jax.random.key(0)
    )
    step = jax.jit(functools.partial(flax_clm.train_step, axis_name=None))
    for offset in (0, 0, 0, 0, 10**6):  # a token outside the table makes the loss NaN
        state, metrics = step(state, {"input_ids": ids + offset})
    assert np.isnan(metrics["loss"])
    found = optax.tree.get_all_with_path(state.opt_state, "count")
    assert [count for path, count in found if "Schedule" in path[-1].tuple_name] == counts


def test_only_trainable_weights_change_or_have_moments(flags, tmp_path, out):
    flags += ["--weight_decay", 0.1]
    train(flags, "--max_steps", 1, "--output_dir", tmp_path / "base")
    result = train(flags, "--model_name_or_path", tmp_path / "base", trainable=lambda weight: ".mlp." in weight.name)
    before, after = (flatten_dict(flax_clm.load_pretrained(folder).params) for folder in (tmp_path / "base", out))
    changed = {path for path in before if not np.array_equal(before[path], after[path])}
    assert {path[-2:] for path in changed} == {
        (matrix, leaf) for matrix in ("up", "down") for leaf in ("kernel", "bias")
    }
    moments = sum(leaf.size for leaf in jax.tree.leaves(result.state.opt_state) if leaf.ndim)
    assert moments == 2 * sum(before[path].size for path in changed)


def test_an_optimizer_gets_the_schedule_and_the_clipping(flags, tmp_path):
    flags += ["--max_grad_norm", 0.01, "--learning_rate", 0.5, "--max_steps", 2]
    seen = []
    train(flags, optimizer=optax.sgd, callbacks=[lambda _, state: seen.append(jax.device_get(state.params))])
    assert optax.tree.norm(optax.tree.sub(*seen)) == pytest.approx(0.25 * 0.01, rel=1e-3)


def test_a_callback_sees_the_state_of_its_records_step_and_adds_to_the_record(flags, out):
    train(flags, "--do_eval", "--logging_steps", 2, callbacks=[lambda _, state: {"seen": state.step}])
    assert [(each["step"], each["seen"]) for each in records(out)] == [(2, 2), (4, 4), (6, 6), (6, 6)]


def test_a_callback_may_not_replace_a_metric(flags, out):
    with pytest.raises(flax_clm.ArgumentError, match="returned train_loss"):
        train(flags, callbacks=[lambda _, state: {"train_loss": 0}])
    assert checkpoint_steps(out) == [1]


@pytest.mark.parametrize(
    ("more", "extensions", "words"),
    [
        ([], {"objective": lambda model, batch, rng: batch.targets.sum()}, "a summed loss, a count"),
        ([], {"objective": lambda model, batch, rng: (1.0, 1, {"a": {"b": 1.0}})}, "all scalars"),
        ([], {"optimizer": "lion"}, "takes an optax transformation"),
        ([], {"optimizer": lambda _: optax.adam(1e-3)}, "ignores the schedule"),
        ([], {"optimizer": lambda rate: optax.MultiSteps(optax.sgd(rate), 2)}, "--gradient_accumulation_steps"),
        ([], {"optimizer": optax.contrib.schedule_free_adamw}, "would save the wrong ones"),
        ([], {"optimizer": optax.adam(1e-3)}, "--learning_rate would do nothing"),
        (["--weight_decay", 0.1], {"optimizer": optax.lion}, "takes the place of --weight_decay"),
        ([], {"trainable": lambda weight: False}, "none of the weights"),
    ],
)
def test_what_cannot_be_honoured_is_refused(flags, out, more, extensions, words):
    with pytest.raises(flax_clm.ArgumentError, match=words):
        train(flags, *more, **extensions)
    assert not out.exists()


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_weight_has_a_role_and_each_axis_name_has_one_size(variant):
    sizes = {}
    for path, weight in flatten_dict(param_shapes(tiny_model(variant).decoder.config)).items():
        role, axes = spec_of(path)
        assert role in (("embedding", "matrix") if weight.ndim == 2 else ("norm", "bias")), path
        for axis, size in zip(axes, weight.shape, strict=True):
            assert sizes.setdefault(axis, size) == size, (path, axis)
    assert sizes["vocabulary"] == 97
