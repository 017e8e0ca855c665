import jax
import numpy as np
import optax
import pytest

from flax_clm import TrainingArguments, create_learning_rate_fn, create_optimizer
from flax_clm.errors import ArgumentError
from flax_clm.ops.orthogonalise import orthogonalise

RATE, DECAY = 0.05, 0.3
SHAPES = {"tokens": {"embedding": (130, 140)}, "layer_0": {"kernel": (150, 130), "bias": (130,)}}
SHAPES |= {"layer_1": {"kernel": (150, 130), "scale": (9,)}, "head": {"kernel": (9, 7)}}
LEAVES = [(module, name) for module in SHAPES for name in SHAPES[module]]


@pytest.mark.parametrize("warmup", [0, 7])
@pytest.mark.parametrize(
    ("kind", "ratio", "name", "options"),
    [
        ("linear", 0, "linear", {}),
        ("linear", 0.2, "polynomial", {"lr_end": 0.2 * RATE}),
        ("cosine", 0, "cosine", {}),
        ("cosine", 0.2, "cosine_with_min_lr", {"min_lr_rate": 0.2}),
        ("constant", 0, "constant_with_warmup", {}),
        ("inverse_sqrt", 0, "inverse_sqrt", {}),
        ("warmup_stable_decay", 0, "warmup_stable_decay", {"num_decay_steps": 5}),
    ],
)
def test_schedules_are_those_of_transformers(kind, ratio, name, options, warmup):
    torch = pytest.importorskip("torch")
    import transformers

    theirs = transformers.get_scheduler(name, torch.optim.SGD([torch.zeros(1)], RATE), warmup, 50, options)
    wanted = [RATE * theirs.lr_lambdas[0](done) for done in range(51)]
    ours = create_learning_rate_fn(50, warmup, RATE, kind, ratio)
    assert list(map(ours, range(51))) == pytest.approx(wanted, abs=1e-12)
    np.testing.assert_allclose(jax.jit(ours)(np.arange(51)), wanted, atol=1e-8)


@pytest.mark.parametrize("kind", ["linear", "cosine", "inverse_sqrt", "warmup_stable_decay"])
def test_a_schedule_decays_to_its_final_ratio_and_still_warms_up_from_0(kind):
    rates = list(map(create_learning_rate_fn(100, 4, 1.0, kind, 0.25, 30), range(101)))
    assert rates[:5] == [0, 0.25, 0.5, 0.75, 1]
    assert rates[4:] == sorted(rates[4:], reverse=True)
    assert rates[100] == 0.25
    assert {create_learning_rate_fn(100, 0, 1.0, kind, 1.0)(done) for done in range(101)} == {1}


def drawn(seed):
    rng = np.random.default_rng(seed)
    return {
        module: {name: rng.standard_normal(shape, np.float32) for name, shape in leaves.items()}
        for module, leaves in SHAPES.items()
    }


def ours_after_three_steps(optim, **flags):
    args = TrainingArguments(output_dir="unused", optim=optim, weight_decay=DECAY, max_grad_norm=0, **flags)
    tx, params = create_optimizer(args, lambda _: RATE), drawn(0)
    state, update = tx.init(params), jax.jit(tx.update)
    for seed in (1, 2, 3):
        updates, state = update(drawn(seed), state, params)
        params = optax.apply_updates(params, updates)
    return params


OWN_SETTINGS = {"learning_rate": RATE, "muon_learning_rate": 0.4 * RATE, "muon_weight_decay": 2.0}


@pytest.mark.parametrize(("optim", "flags"), [("adamw", {}), ("muon", {}), ("muon", OWN_SETTINGS)])
def test_adamw_and_muon_are_those_of_pytorch(optim, flags):
    """PyTorch's Muon multiplies in bfloat16. An update is 0.01 on average."""
    torch = pytest.importorskip("torch")
    ours = ours_after_three_steps(optim, **flags)
    for module, name in LEAVES:
        weight = torch.tensor(drawn(0)[module][name])
        options = {"lr": RATE, "weight_decay": DECAY * (name in ("kernel", "embedding"))}
        is_muon = optim == "muon" and name == "kernel" and module != "head"
        if is_muon and flags:
            options = {"lr": flags["muon_learning_rate"], "weight_decay": flags["muon_weight_decay"]}
        theirs = (
            torch.optim.Muon([weight], adjust_lr_fn="match_rms_adamw", **options)
            if is_muon
            else torch.optim.AdamW([weight], **options)
        )
        for seed in (1, 2, 3):
            weight.grad = torch.tensor(drawn(seed)[module][name])
            theirs.step()
        error = np.abs(ours[module][name] - weight.numpy())
        assert error.mean() < 1e-3 if is_muon else error.max() < 1e-5, (module, name)


@pytest.mark.parametrize("shape", [(40, 24), (24, 40)])
def test_orthogonalising_applies_the_polynomial_to_each_singular_value(shape):
    matrix = np.random.default_rng(0).standard_normal(shape)
    matrix /= np.linalg.norm(matrix)
    left, values, right = np.linalg.svd(matrix, full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    np.testing.assert_allclose(orthogonalise(np.float32(7 * matrix), np.float32), left * values @ right, atol=1e-5)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"muon_learning_rate": 0.01}, "--muon_learning_rate needs --optim muon"),
        ({"muon_weight_decay": 0.0, "adafactor": True}, "--muon_weight_decay needs --optim muon"),
        ({"optim": "muon", "muon_learning_rate": 0.01, "learning_rate": 0}, "must be above 0"),
    ],
)
def test_muons_own_flags_are_refused_where_they_would_do_nothing(flags, words):
    with pytest.raises(ArgumentError, match=words):
        TrainingArguments(output_dir="unused", **flags)


def test_adafactor_moves_adapters_that_start_at_zero():
    tx = create_optimizer(TrainingArguments(output_dir="unused", adafactor=True), lambda _: RATE)
    params = {"module": {"lora_b": np.zeros((2, 3), np.float32)}}
    updates, _ = tx.update(jax.tree.map(np.ones_like, params), tx.init(params), params)
    np.testing.assert_allclose(updates["module"]["lora_b"], -RATE, rtol=1e-5)


def test_adafactor_follows_its_paper_and_decays_by_the_rate():
    def rms(x):
        return np.sqrt(np.mean(x**2))

    ours = ours_after_three_steps("adafactor")
    for module, name in LEAVES:
        weight, second = drawn(0)[module][name].astype(np.float64), 0
        for step in (1, 2, 3):
            grad, kept = drawn(step)[module][name], 1 - step**-0.8
            second = estimate = kept * second + (1 - kept) * grad**2
            if min(grad.shape) >= 128 and grad.ndim == 2:
                estimate = np.outer(second.sum(axis=1), second.sum(axis=0)) / second.sum()
            update = grad / np.sqrt(estimate)
            decay = DECAY * (name in ("kernel", "embedding"))
            weight = weight - RATE * (rms(weight) * update / max(1, rms(update)) + decay * weight)
        np.testing.assert_allclose(ours[module][name], weight, atol=1e-5)
