"""LoRA's trained rows, and the adapter that peft loads."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import optax
import pytest
import transformers

from flax_clm import ArgumentError, ModelError, export_model, load_pretrained, save_pretrained
from flax_clm.checkpoint import save_checkpoint
from flax_clm.models.decoder import Decoder
from flax_clm.models.families import decoder_config
from flax_clm.models.fresh import param_shapes
from flax_clm.models.lora import Base, Lora, merged
from flax_clm.ops.loss import IGNORED
from flax_clm.pretrained.adapter import Adapter
from flax_clm.pretrained.config import build_config
from flax_clm.steps import train_step
from flax_clm.train_state import TrainState
from tests.helpers import VARIANTS, random_ids, snapshot, summed_loss, tiny_model, write_rows

KEY = jax.random.PRNGKey(0)
NO_BASE = Base("nowhere/base", None, "")


def random_adapters(lora):
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: 0.2 * rng.standard_normal(x.shape, np.float32), jax.eval_shape(lora.init, KEY))


def state_of(decoder, frozen, lora, adapters):
    state = TrainState.create(decoder=decoder, params=adapters, tx=optax.sgd(1.0), dropout_rng=KEY)
    return state.replace(frozen=frozen, lora=lora)


def checkpoint_of(inputs, folder):
    state = state_of(inputs.model.decoder, None, inputs.lora, random_adapters(inputs.lora))
    return save_checkpoint(folder, state, inputs.model, save_optimizer=False)


def assert_peft_agrees(folder, ids, wanted):
    peft, torch = pytest.importorskip("peft"), pytest.importorskip("torch")
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(folder / "adapter")
    for reference in (adapted, transformers.AutoModelForCausalLM.from_pretrained(folder)):
        np.testing.assert_allclose(wanted, reference(torch.tensor(ids)).logits.detach(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "variant", [name if name == "gemma2" else pytest.param(name, marks=pytest.mark.slow) for name in VARIANTS]
)
def test_peft_gives_our_logits_with_trained_rows(tmp_path, variant):
    model, ids = tiny_model(variant, noise=0.3), random_ids(2, 20)
    save_pretrained(model, tmp_path / "base")
    lora = Lora.create(model.decoder.config, 2, None, [], Base(str(tmp_path / "base"), None, ""))
    lora = dataclasses.replace(lora, tokens=tuple(np.unique(ids[:, :3]).tolist()))
    adapters = random_adapters(lora)
    adapted = dataclasses.replace(model, params=lora.attach(model.params, adapters), adapter=Adapter(lora, adapters))
    save_pretrained(adapted, tmp_path / "out")
    assert_peft_agrees(tmp_path / "out", ids, adapted(ids))


@pytest.mark.parametrize(
    ("variant", "dtype", "bound"),
    [
        ("gemma2", "float32", 1e-5),
        pytest.param("gptj", "float32", 1e-5, marks=pytest.mark.slow),
        pytest.param("gptj", "bfloat16", 3e-2, marks=pytest.mark.slow),
        pytest.param("gpt2", "float16", 3e-3, marks=pytest.mark.slow),
    ],
)
def test_the_rows_get_the_gradient_that_they_have_in_the_merged_model(variant, dtype, bound):
    model, ids = tiny_model(variant, dtype, noise=0.1, num_hidden_layers=1), random_ids(2, 12)
    tokens = np.unique(ids[:, 3:6])
    lora = dataclasses.replace(Lora.create(model.decoder.config, 2, None, [], NO_BASE), tokens=tuple(tokens.tolist()))
    adapters, targets = random_adapters(lora), np.roll(ids, -1, axis=1)
    targets[:, -1] = IGNORED
    whole = jax.tree.map(lambda x: x.read() if hasattr(x, "read") else x, merged(lora.attach(model.params, adapters)))

    def plain_loss(params):
        logits = Decoder(model.decoder.config).apply({"params": params}, ids)
        return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], ids[:, 1:]).sum()

    wanted = jax.jit(jax.grad(plain_loss))(whole)
    got = jax.jit(jax.grad(lambda each: summed_loss(model.decoder, lora.attach(model.params, each), ids, targets)))
    for name, (module, leaf) in lora.tables.items():
        rows = (wanted[module][leaf].T if module == "head" else wanted[module][leaf])[tokens]
        np.testing.assert_allclose(got(adapters)[name]["lora_rows"], rows, atol=bound * np.abs(rows).max(), rtol=0)


@pytest.mark.parametrize("tied", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_trained_rows_add_no_gradient_or_copy_of_the_whole_table(tied):
    options = {"vocab_size": 100_000, "num_hidden_layers": 1, "hidden_size": 128, "tie_word_embeddings": tied}
    config = decoder_config(build_config(VARIANTS["llama"] | options))

    def cost(tokens):
        lora = dataclasses.replace(Lora.create(config, 2, None, [], NO_BASE), tokens=tokens)
        state = jax.eval_shape(
            lambda frozen: state_of(Decoder(config), frozen, lora, lora.init(KEY)), param_shapes(config)
        )
        step = jax.jit(train_step, static_argnums=2, donate_argnums=0)
        compiled = step.lower(state, {"input_ids": random_ids(8, 64)}, None).compile()
        return np.array([compiled.cost_analysis()["flops"], compiled.memory_analysis().temp_size_in_bytes])

    np.testing.assert_array_less(cost((1, 2, 99_999)) / cost(()), 1.02)


def test_the_rows_of_a_templates_tokens_start_from_the_frozen_ones(inputs_of, chat_base, chats):
    lora = inputs_of("--model_name_or_path", chat_base, "--lora_rank", 2, "--train_file", chats).lora
    assert lora.tokens == (512, 513)
    start, base = lora.init(KEY), load_pretrained(chat_base).params
    np.testing.assert_array_equal(start["model.embed_tokens"]["lora_rows"], base["tokens"]["embedding"][512:514])
    np.testing.assert_array_equal(start["lm_head"]["lora_rows"], base["head"]["kernel"].T[512:514])


def test_the_rows_of_special_tokens_in_the_text_are_trained(inputs_of, chat_base, tmp_path):
    flags = ("--model_name_or_path", chat_base, "--lora_rank", 2)
    text = write_rows(tmp_path / "text.jsonl", ["the king"] * 50 + ["my <|in_text|> lord"])
    assert inputs_of(*flags, "--train_file", text).lora.tokens == (0, 515)
    assert inputs_of(*flags, "--train_file", text, "--streaming", "--max_steps", 1).lora.tokens == (0, 515)


def test_a_dry_run_knows_the_trained_rows_without_any_weights(inputs_of, chat_base, chats, tmp_path):
    shutil.copytree(chat_base, tmp_path / "bare", ignore=shutil.ignore_patterns("*model.*"))
    sized = inputs_of("--model_name_or_path", tmp_path / "bare", "--lora_rank", 2, "--train_file", chats, "--dry_run")
    assert jax.eval_shape(sized.lora.init, KEY)["lm_head"]["lora_rows"].shape == (2, 32)


def test_a_run_without_trained_rows_goes_on_without_them(inputs_of, chat_base, chats, tmp_path):
    flags = (
        "--model_name_or_path",
        chat_base,
        "--lora_rank",
        2,
        "--lora_target_modules",
        "q_proj",
        "--train_file",
        chats,
    )
    inputs = inputs_of(*flags)
    old = checkpoint_of(dataclasses.replace(inputs, lora=dataclasses.replace(inputs.lora, tokens=())), tmp_path / "old")
    setting = "LoRA of rank 2 and alpha 4 on self_attn.q_proj"
    assert str(inputs_of(*flags, named=old).lora) == setting
    newest = dataclasses.replace(old, record=old.record | {"run": {"settings": {"lora": {"rows": 0}}}})
    assert str(inputs_of(*flags, newest=newest).lora) == setting


@pytest.mark.parametrize("variant", ["gptj", pytest.param("llama-3", marks=pytest.mark.slow)])
def test_added_tokens_are_trained_and_load_in_peft(inputs_of, tokenizer, chat_tokenizer, chats, tmp_path, variant):
    model = tiny_model(variant, noise=0.3, vocab_size=512, num_hidden_layers=1)
    save_pretrained(dataclasses.replace(model, tokenizer=tokenizer), tmp_path / "base")
    flags = ("--model_name_or_path", tmp_path / "base", "--tokenizer_name", chat_tokenizer, "--train_file", chats)
    inputs = inputs_of(*flags, "--lora_rank", 2, "--resize_token_embeddings")
    assert inputs.lora.tokens == (512, 513)
    export_model(checkpoint_of(inputs, tmp_path / "checkpoint").path, tmp_path / "exported")

    frozen, ids = jax.tree.map(lambda lazy: lazy.read(), inputs.open_params()), np.array([[512, 5, 513, 7]])
    trained = dataclasses.replace(inputs.model, params=inputs.lora.attach(frozen, random_adapters(inputs.lora)))
    assert_peft_agrees(tmp_path / "exported", ids, trained(ids))
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "exported" / "adapter").eos_token_id == 513
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "exported" / "adapter").eos_token_id == [513, 0]


@pytest.mark.parametrize(
    ("overrides", "removed", "reason"),
    [
        ("rope_theta=100", "nothing", "differs from the run's in rope_theta"),
        ("rope_theta=10000.0", "model.safetensors", "can't read the flax_model.msgpack"),
        ("attention_dropout=0.1,max_position_embeddings=128", "nothing", None),
    ],
)
def test_no_adapter_is_written_that_peft_would_misread(
    inputs_of, chat_base, chats, tmp_path, caplog, overrides, removed, reason
):
    base = shutil.copytree(chat_base, tmp_path / "base", ignore=shutil.ignore_patterns(removed))
    inputs = inputs_of(
        "--model_name_or_path", base, "--lora_rank", 2, "--train_file", chats, "--config_overrides", overrides
    )
    assert bool(inputs.lora.peft_obstacle) == bool(reason)
    export_model(checkpoint_of(inputs, tmp_path / "checkpoint").path, tmp_path / "exported")
    assert (tmp_path / "exported" / "adapter").exists() == (reason is None)
    assert reason is None or reason in caplog.text


def test_an_adapter_beside_the_weights_is_never_passed_over(chat_base, tmp_path):
    folder = shutil.copytree(chat_base, tmp_path / "model")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2}))
    with pytest.raises(ModelError, match="adapter beside its weights"):
        load_pretrained(folder)
    (folder / "config.json").unlink()
    with pytest.raises(ModelError, match="only an adapter"):
        load_pretrained(folder)


def test_saving_sets_aside_another_models_adapter(chat_base, tmp_path):
    folder = shutil.copytree(chat_base, tmp_path / "model")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2}))
    save_pretrained(load_pretrained(chat_base), folder)
    assert (folder / "adapter_config.json.old").exists()
    jax.tree.map(np.testing.assert_array_equal, load_pretrained(folder).params, load_pretrained(chat_base).params)


def test_an_export_removes_the_adapter_of_the_model_that_it_replaces(inputs_of, chat_base, chats, tmp_path):
    inputs = inputs_of("--model_name_or_path", chat_base, "--lora_rank", 2, "--train_file", chats)
    export_model(checkpoint_of(inputs, tmp_path / "checkpoint").path, tmp_path / "exported")
    assert "adapter/adapter_model.safetensors" in snapshot(tmp_path / "exported")
    export_model(chat_base, tmp_path / "exported", overwrite=True)
    assert snapshot(tmp_path / "exported").keys() == snapshot(chat_base).keys() - {"flax_model.msgpack"}


def test_nothing_is_written_over_what_a_lora_run_or_an_export_reads(inputs_of, chat_base, chats, tmp_path):
    real, base = shutil.copytree(chat_base, tmp_path / "real"), shutil.copytree(chat_base, tmp_path / "base")
    (base / "model.safetensors").unlink()
    (base / "model.safetensors").symlink_to(real / "model.safetensors")
    inputs = inputs_of("--model_name_or_path", base, "--lora_rank", 2, "--train_file", chats)
    checkpoint, before = checkpoint_of(inputs, tmp_path / "checkpoint").path, snapshot(real)
    export_model(checkpoint, tmp_path / "merged")

    for source in (checkpoint, tmp_path / "merged"):
        for target in (base, real):
            with pytest.raises(ArgumentError, match="frozen model"):
                export_model(source, target, overwrite=True)
        with pytest.raises(ArgumentError, match="frozen model"):
            save_pretrained(load_pretrained(source), base)
        flags = ("--model_name_or_path", source, "--train_file", chats)
        assert {base, base / "model.safetensors"} <= set(inputs_of(*flags).reads)
        with pytest.raises(ArgumentError, match="frozen model"):
            inputs_of(*flags, "--output_dir", base)
    with pytest.raises(ArgumentError, match="--tokenizer_name"):
        export_model(chat_base, real, tokenizer_name=str(real), overwrite=True)
    assert snapshot(real) == snapshot(base) == before
