import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flax_clm.errors import ModelError
from flax_clm.models.config import Rotary
from flax_clm.models.families import decoder_config
from flax_clm.models.fresh import init_params
from flax_clm.models.positions import rotate
from flax_clm.pretrained.config import build_config, config_options
from tests.helpers import VARIANTS, random_ids, tiny_model

DROPOUTS = [
    (variant, option)
    for variant in VARIANTS
    if "-" not in variant
    for option in config_options(build_config(VARIANTS[variant]))
    if option.endswith(("dropout", "pdrop")) and not option.startswith(("summary", "classifier"))
]


@pytest.mark.parametrize(("variant", "option"), DROPOUTS)
def test_every_dropout_is_honoured_and_follows_the_key(variant, option):
    model, ids = tiny_model(variant, noise=0.1, **{option: 0.3}), random_ids(2, 8)
    apply = jax.jit(lambda key: model.decoder.apply({"params": model.params}, ids, key))
    first, again, other = (apply(jax.random.PRNGKey(seed)) for seed in (0, 0, 1))
    np.testing.assert_array_equal(first, again)
    assert np.abs(first - other).max() > 1e-2


def test_rotary_angles_stay_exact_in_bfloat16():
    turned = rotate(jnp.ones((1, 1, 1, 2), jnp.bfloat16), jnp.array([[4097]]), Rotary((1.0,)))
    wanted = [np.cos(4097) - np.sin(4097), np.cos(4097) + np.sin(4097)]
    np.testing.assert_allclose(turned.astype(jnp.float32).ravel(), wanted, atol=0.01)


@pytest.mark.parametrize(
    ("variant", "options", "named"),
    [
        ("gpt2", {"model_type": "bert"}, "gpt2, gpt_neo, gpt_neox"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"activation_function": "mish"}, "mish"),
        ("gpt2", {"attn_pdrop": 1.0}, "attn_pdrop"),
        ("gpt2", {"num_attention_heads": 5}, "5 attention heads"),
        ("gpt2", {"num_hidden_layers": 0}, "n_layer"),
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(variant, options, named):
    with pytest.raises(ModelError, match=named):
        decoder_config(build_config(VARIANTS[variant] | options))


def test_bfloat16_scores_survive_a_large_key_bias():
    exact, narrow, ids = tiny_model("gpt_neox", noise=0.1), tiny_model("gpt_neox", "bfloat16"), random_ids(2, 32)
    for layer in ("layer_0", "layer_1"):
        exact.params[layer]["k"]["bias"].reshape(4, 8)[:, 4:] += 1000  # the channels that aren't rotated
    got = narrow.decoder.apply({"params": exact.params}, ids)
    np.testing.assert_allclose(got, exact(ids), atol=0.03)


def test_fresh_layers_all_differ_and_come_from_one_function():
    config, functions = tiny_model("llama", num_hidden_layers=5).decoder.config, set()
    params = init_params(config, jax.random.PRNGKey(0), lambda make, key: functions.add(make) or make(key))
    assert len(functions) == 2
    kernels = [np.ravel(params[f"layer_{index}"][name]["kernel"]) for index in range(5) for name in ("q", "out")]
    np.testing.assert_allclose(np.corrcoef(kernels), np.eye(10), atol=0.15)
