"""Loading and saving transformers tokenizers."""

from pathlib import Path
from typing import Any

from flax_clm.errors import ModelError, one_line
from flax_clm.formats.files import read_json, write_json
from flax_clm.pretrained.location import Location

_SETTINGS = "tokenizer_config.json"
_VOCABULARIES = (
    "tokenizer.json",
    "vocab.json",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "vocab.txt",
)


def load_tokenizer(location: Location, trust_remote_code: bool = False) -> Any | None:
    """None if there is none. Given only a config, transformers would make one that encodes all text to nothing."""
    if not any(location.file(name) for name in (*_VOCABULARIES, _SETTINGS)):
        return None
    from transformers import AutoTokenizer

    name = str(location.local_path or location)
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code, **location.hub_options)
    except Exception as error:  # the Rust library raises plain Exception
        raise ModelError(f"Can't load the tokenizer in {location}: {one_line(error)}") from error
    if not tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys():
        raise ModelError(f"The tokenizer in {location} has no vocabulary. Name another with --tokenizer_name.")
    return tokenizer


def vocabulary_size(tokenizer: Any) -> int:
    """The rows that an embedding table needs for it."""
    return max(tokenizer.get_vocab().values()) + 1


def write_tokenizer(folder: Path, tokenizer: Any) -> None:
    """In a form that transformers 4 reads too."""
    tokenizer.save_pretrained(folder)
    settings = read_json(folder / _SETTINGS)
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    write_json(folder / _SETTINGS, settings)
