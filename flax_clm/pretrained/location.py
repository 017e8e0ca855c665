"""A folder or a Hub repository, and the files in it."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from flax_clm.errors import ArgumentError, ModelError, explain
from flax_clm.formats.files import file_checksum, json_checksum
from flax_clm.formats.paths import as_path, is_url, on_disk
from flax_clm.formats.weights import FORMATS, INDEX, MSGPACK, WeightFiles, shard_names

STATE = "training_state.json"  # a folder with this file is a checkpoint
ADAPTER_SETTINGS = "adapter_config.json"  # transformers and peft apply an adapter if they find this file


def checked_token(token: str | None) -> str | None:
    """Refuse a token that can't go in a header, since the HTTP library's error would print it."""
    if token and not re.fullmatch(r"[!-~]*", token.strip()):
        raise ArgumentError("The token holds a space, a line break or another stray character. Copy it again.")
    return None if token is None else token.strip()


@dataclass(frozen=True)
class Location:
    name: str
    token: str | None = field(default=None, repr=False)
    cache_dir: str | None = None
    revision: str | None = None

    def __post_init__(self) -> None:
        if self.revision and self.path:
            raise ModelError(f"--model_revision is for Hub repositories, but {self.name} is a local folder. Drop it.")

    def __str__(self) -> str:
        return self.name

    @property
    def path(self) -> Path | None:
        """Its path on disk or in a bucket, or None if it is on the Hub or doesn't exist."""
        path = as_path(self.name)
        return path if path.exists() else None

    @property
    def hub_options(self) -> dict[str, Any]:
        return {"token": checked_token(self.token), "cache_dir": self.cache_dir, "revision": self.revision}

    def file(self, name: str) -> Path | None:
        """The file on this disk, downloaded if need be, or None if there is no such file."""
        if folder := self.path:
            return on_disk(folder / name) if (folder / name).is_file() else None
        if self.name.startswith(("/", ".", "~")) or self.name.count("/") > 1 or is_url(self.name):
            raise ModelError(f"The folder {self.name} doesn't exist.")
        from transformers.utils import cached_file

        failure = f"{self.name} is not a local folder, and the Hub didn't give its {name}"
        remedy = "Check the name and revision, and pass --token if it is private."
        with explain((OSError, ValueError), ModelError, failure, remedy, secret=self.token):
            found = cached_file(self.name, name, _raise_exceptions_for_missing_entries=False, **self.hub_options)
        return Path(found) if found else None

    def weights(self) -> WeightFiles:
        # A checkpoint's weights are its msgpack. Any others beside them came with the model that it started from.
        is_checkpoint = self.path and self.file(STATE) and (self.file(MSGPACK) or self.file(MSGPACK + INDEX))
        for format in [MSGPACK] if is_checkpoint else FORMATS:
            if single := self.file(format):
                return WeightFiles(format, (single,))
            if index := self.file(format + INDEX):
                return WeightFiles(format, tuple(self._shard(name, index) for name in shard_names(index)))
        raise ModelError(f"{self} holds no weights: there is no {', '.join(FORMATS)} in it.")

    def weights_checksum(self) -> str:
        return json_checksum([file_checksum(path) for path in self.weights().paths])

    def _shard(self, name: str, index: Path) -> Path:
        if shard := self.file(name):
            return shard
        raise ModelError(f"{self} lacks {name}, which its {index.name} lists.")
