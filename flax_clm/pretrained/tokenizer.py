"""Loading and saving transformers tokenizers."""

import dataclasses
import json
import logging
import shutil
import tempfile
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from flax_clm.errors import ModelError, explain
from flax_clm.formats.files import read_json, write_json
from flax_clm.formats.paths import download_place, is_url, on_disk
from flax_clm.models.families import Config
from flax_clm.pretrained.config import CONFIG, write_config
from flax_clm.pretrained.location import Location

logger = logging.getLogger(__name__)

_GPT2_END = "<|endoftext|>"
_USUAL_SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
_SHARE_IN_COMMON = 0.9  # a related tokenizer keeps the ids of at least this share of a model's tokens
_PROBE = "It's 12345, said the Kings.\n\n    caf\u00e9 (or not)"
_LOADING_OPTIONS = ("token", "cache_dir", "revision", "is_local", "local_files_only", "from_slow")
_SETTINGS = "tokenizer_config.json"
# transformers applies these on top of tokenizer.json and the settings.
OVERRIDING_FILES = (
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
_VOCABULARIES = (
    "tokenizer.json",
    "vocab.json",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "vocab.txt",
)
TOKENIZER_FILES = (*_VOCABULARIES, _SETTINGS, "merges.txt", *OVERRIDING_FILES)  # as glob patterns


def load_tokenizer(location: Location, trust_remote_code: bool = False) -> Any | None:
    """Returns None if there are no tokenizer files. From a config alone, transformers would make an empty one."""
    if not any(location.file(name) for name in (*_VOCABULARIES, _SETTINGS)):
        return None
    from transformers import AutoTokenizer

    name = str(location.path or location)
    if location.path and is_url(name):
        for pattern in (*TOKENIZER_FILES, CONFIG):
            for path in location.path.glob(pattern):
                on_disk(path)
        name = str(download_place(location.path))
    with explain(Exception, ModelError, f"Can't load the tokenizer in {location}"):  # the Rust library raises that
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code, **location.hub_options)
    if not tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys():
        raise ModelError(f"The tokenizer in {location} has no vocabulary. Name another with --tokenizer_name.")
    return tokenizer


def require_tokenizer(location: Location, trust_remote_code: bool) -> Any:
    tokenizer = load_tokenizer(location, trust_remote_code)
    if tokenizer is None:
        raise ModelError(f"--tokenizer_name {location} holds no tokenizer files. Name a model that has them.")
    return tokenizer


def read_chat_template(location: Location, trust_remote_code: bool) -> Any:
    """Read it from a Jinja file, or from a model's tokenizer."""
    if location.path and location.path.is_file():
        return location.path.read_text("utf-8-sig")
    if location.name.lower().endswith((".jinja", ".jinja2", ".j2", ".txt")):
        raise ModelError(f"--chat_template {location} doesn't exist.")
    tokenizer = load_tokenizer(location, trust_remote_code)
    if tokenizer is None or not tokenizer.chat_template:
        raise ModelError(f"--chat_template {location} has no chat template. Name a Jinja file, or a chat model.")
    return tokenizer.chat_template


def tokenizer_for(config: Config, location: Location, name: str | None, trust_remote_code: bool) -> Any | None:
    """Load the tokenizer called `name`, or else the model's own."""
    if not name:
        own = load_tokenizer(location, trust_remote_code)
        return None if own is None else without_surplus_end_token(own, config)
    named = dataclasses.replace(location, name=name, revision=None)
    tokenizer = without_surplus_end_token(require_tokenizer(named, trust_remote_code), config)
    check_related(tokenizer, named, [location], trust_remote_code)
    tokenizer = as_reloaded(tokenizer, config)
    check_vocabulary(tokenizer, config, "Name the tokenizer that the model was trained with.")
    return tokenizer


def check_related(tokenizer: Any, named: Location, models: list[Location], trust_remote_code: bool) -> None:
    """Refuse a tokenizer whose ids mean other text than they do to each of these models. Added tokens may differ."""
    if named.name in [model.name for model in models]:
        return
    vocabulary, problems = tokenizer.get_vocab(), []
    for model in models:
        try:
            own = load_tokenizer(model, trust_remote_code)
        except ModelError:
            continue  # a broken tokenizer may be the reason why another was named
        if own is None:
            continue
        ordinary = own.get_vocab().items() - own.get_added_vocab().items()
        kept = len(ordinary & vocabulary.items())
        if kept >= _SHARE_IN_COMMON * len(ordinary):
            return
        problems.append(f"only {kept:,} of the {len(ordinary):,} tokens of {model} have the same id in it")
    if problems:
        raise ModelError(
            f"--tokenizer_name {named} is unrelated to the model's own tokenizer: {problems[0]}.\n"
            "Drop the flag. To change the vocabulary on purpose, copy the model and save this tokenizer in the copy."
        )


def without_surplus_end_token(tokenizer: Any, config: Config) -> Any:
    """Beside a GPT-2 config, transformers adds GPT-2's end token to any vocabulary that lacks it.

    If the model has no row for that one, and the vocabulary has `</s>`, then that is the end token.
    """
    is_surplus = tokenizer.eos_token == _GPT2_END and tokenizer.eos_token_id == config.vocab_size
    if not (is_surplus and tokenizer.is_fast and "</s>" in tokenizer.get_added_vocab()):
        return tokenizer
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerFast

    rules = json.loads(tokenizer.backend_tokenizer.to_str())
    rules["added_tokens"] = [token for token in rules["added_tokens"] if token["content"] != _GPT2_END]
    roles = {role: token for role, token in _USUAL_SPECIAL_TOKENS.items() if token in tokenizer.get_added_vocab()}
    logger.info("The end token is </s>, since the model has no room for %s", _GPT2_END)
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(rules)), chat_template=tokenizer.chat_template, **roles
    )


@dataclasses.dataclass(frozen=True)
class TokenizerFiles:
    """Stands in for a tokenizer that `write_tokenizer` has saved, to save it again without building it."""

    folder: Path

    @classmethod
    def find(cls, folder: Path) -> "TokenizerFiles | None":
        is_copyable = (folder / _SETTINGS).is_file() and "auto_map" not in read_json(folder / _SETTINGS)
        return cls(folder) if is_copyable else None

    def save_pretrained(self, target: Path) -> None:
        for pattern in TOKENIZER_FILES:
            for path in self.folder.glob(pattern):
                copy = target / Path(pattern).with_name(path.name)
                copy.parent.mkdir(exist_ok=True)
                shutil.copyfile(on_disk(path), copy)


def check_vocabulary(tokenizer: Any, config: Config, remedy: str) -> None:
    if (size := vocabulary_size(tokenizer)) > config.vocab_size:
        raise ModelError(
            f"The tokenizer has {size} tokens, more than the model's vocab_size of {config.vocab_size}. {remedy}"
        )


def is_tokenizer_file(name: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in TOKENIZER_FILES)


def vocabulary_size(tokenizer: Any) -> int:
    """The number of rows that an embedding table needs for it."""
    return max(tokenizer.get_vocab().values()) + 1


def write_tokenizer(folder: Path, tokenizer: Any) -> None:
    """Save it in a form that transformers 4 reads too."""
    tokenizer.save_pretrained(folder)
    settings = read_json(folder / _SETTINGS)
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if not isinstance(tokenizer, TokenizerFiles) and tokenizer.is_fast:
        # Version 5 leaves these to tokenizer.json, but some classes of version 4 would then apply their own defaults.
        ids = tokenizer("a")["input_ids"]
        settings["add_bos_token"] = len(ids) > 1 and ids[0] == tokenizer.bos_token_id
        settings["add_eos_token"] = len(ids) > 1 and ids[-1] == tokenizer.eos_token_id
        if hasattr(tokenizer, "legacy"):
            settings["legacy"] = tokenizer.legacy
    # Local paths and credentials must not be published.
    private = {name for name in settings if name.endswith(("_file", "_path")) or name in _LOADING_OPTIONS}
    write_json(folder / _SETTINGS, {name: value for name, value in settings.items() if name not in private})


def as_reloaded(tokenizer: Any, config: Config) -> Any:
    """The tokenizer that transformers will make of this one in a saved model's folder.

    For some families, such as qwen2, it forces the family's own way of splitting text onto any vocabulary. Training
    with another way would give a model that is later fed other tokens than it learnt.
    """
    with tempfile.TemporaryDirectory() as folder:
        write_tokenizer(Path(folder), tokenizer)
        write_config(Path(folder), config)
        reloaded = load_tokenizer(Location(folder))
    assert reloaded is not None
    before, after = tokenizer(_PROBE)["input_ids"], reloaded(_PROBE)["input_ids"]
    if type(reloaded) is type(tokenizer) or (before == after and _splitting(reloaded) == _splitting(tokenizer)):
        return tokenizer
    if reloaded.decode(after) != tokenizer.decode(before):
        raise ModelError(f"transformers can't load this tokenizer for {config.model_type}. Use a byte-level one.")
    logger.info("Text is split by %s, which transformers uses for %s", type(reloaded).__name__, config.model_type)
    return reloaded


def _splitting(tokenizer: Any) -> str:
    return repr(tokenizer.backend_tokenizer.pre_tokenizer) if tokenizer.is_fast else ""
