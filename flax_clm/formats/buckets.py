"""Paths in a bucket, which retry during an outage and never mistake an error for a missing file.

fsspec's drivers retry for seconds only, and then their `isfile`, `isdir` and `glob` answer as if nothing were there.
"""

import contextlib
import functools
import glob
import logging
import re
from typing import Any

import fsspec
from fsspec.utils import glob_translate
from upath.implementations.cloud import CloudPath

from flax_clm.errors import ArgumentError, FlaxClmError, one_line
from flax_clm.formats.retries import Retries, may_pass

_EXTRAS = {"gs": "gcs", "gcs": "gcs", "s3": "s3"}

# The driver's calls that are safe to repeat, each with a verb for messages. Callers of `open` do their own retrying.
_VERBS = {
    **dict.fromkeys(("info", "ukey", "cat_file", "get_file"), "read"),
    **dict.fromkeys(("ls", "listdir", "find"), "list"),
    **dict.fromkeys(("pipe_file", "put_file"), "write"),
    "cp_file": "copy",
    "rm_file": "remove",
}

# gcsfs logs a traceback for every error that it then raises.
logging.getLogger("gcsfs").addFilter(lambda record: not record.exc_info)


class BucketError(FlaxClmError):
    """A bucket refused or was unreachable. Not an OSError, which callers take for a missing or damaged file."""


class _FileSystem:
    """Wraps the fsspec driver of one bucket."""

    def __init__(self, scheme: str, driver: Any) -> None:
        self._scheme = scheme
        self._driver = driver
        self._has_given_up = False  # so that cleaning up after an outage doesn't wait for it again

    def __getattr__(self, name: str) -> Any:
        return functools.partial(self._call, name) if name in _VERBS else getattr(self._driver, name)

    def _call(self, method: str, *args: Any, **options: Any) -> Any:
        key = args[1] if method == "put_file" else args[0]
        action = f"{_VERBS[method]} {self._scheme}://{key}"
        retries = Retries(f"Trying to {action}")
        while True:
            try:
                result = getattr(self._driver, method)(*args, **options)
            except FileNotFoundError:
                self._has_given_up = False
                raise
            except Exception as error:  # each cloud's library has errors of its own
                if not self._has_given_up and retries.wait_after(error):
                    continue
                self._has_given_up = may_pass(error)
                remedy = " Run the same command again when the bucket answers." if self._has_given_up else ""
                raise BucketError(f"Can't {action}: {one_line(error).rstrip('.')}.{remedy}") from error
            self._has_given_up = False
            return result

    def _type_of(self, key: str) -> str | None:
        if "/" not in key.rstrip("/"):
            return "directory"  # the bucket itself
        try:
            return self.info(key)["type"]
        except FileNotFoundError:
            return None

    def exists(self, key: str) -> bool:
        return self._type_of(key) is not None

    def isfile(self, key: str) -> bool:
        return self._type_of(key) == "file"

    def isdir(self, key: str) -> bool:
        return self._type_of(key) == "directory"

    def glob(self, pattern: str, detail: bool = False) -> Any:
        """Lists only once, from the last folder before a wildcard."""
        *folders, _ = pattern.split("/")
        depth = next((at for at, name in enumerate(folders) if glob.has_magic(name)), len(folders))
        root = "/".join(folders[:depth])
        try:
            if depth == len(folders) and "**" not in pattern:
                listed = {info["name"]: info for info in self.ls(root, detail=True)}
            else:
                listed = self.find(root, withdirs=True, detail=True)
        except FileNotFoundError:
            listed = {}
        matches = re.compile(glob_translate(pattern)).match
        found = {key: listed[key] for key in sorted(listed) if matches(key)}
        return found if detail else list(found)


@functools.cache
def _file_system(scheme: str, bucket: str) -> _FileSystem:
    """The first request isn't retried: a mistyped name or missing credentials should be reported at once."""
    if scheme not in _EXTRAS:
        raise ArgumentError(f"{scheme}:// URLs aren't supported. Use gs://, s3:// or a local path.")
    try:
        # Without the listings cache, which would hide what another process has written.
        driver = fsspec.filesystem(scheme, use_listings_cache=False)
        if not driver.exists(bucket):
            driver.ls(bucket)  # raises the real cause, unless the bucket is merely empty
    except ImportError:
        raise ArgumentError(
            f"{scheme}:// URLs need a driver. Install flax_clm with its [{_EXTRAS[scheme]}] extra."
        ) from None
    except (FileNotFoundError, PermissionError):
        raise ArgumentError(
            f"The bucket {scheme}://{bucket} doesn't exist, or your credentials don't open it."
        ) from None
    except Exception as error:  # each cloud's library has errors of its own
        raise BucketError(f"Can't reach {scheme}://{bucket}: {one_line(error)}") from error
    return _FileSystem(scheme, driver)


class BucketPath(CloudPath):
    """Reads and writes whole objects in one call each, which can be repeated."""

    __slots__ = ()

    def __new__(cls, *args: Any, **options: Any) -> "BucketPath":
        return object.__new__(cls)  # UPath would choose a class by the scheme

    @property
    def fs(self) -> Any:
        return _file_system(self.protocol, self.path.partition("/")[0])

    def read_bytes(self) -> bytes:
        return self.fs.cat_file(self.path)

    def read_text(self, encoding: str | None = None, errors: str | None = None, newline: str | None = None) -> str:
        return self.read_bytes().decode(encoding or "utf-8", errors or "strict")

    def write_bytes(self, data: bytes) -> int:
        self.fs.pipe_file(self.path, data)
        return len(data)

    def unlink(self, missing_ok: bool = False) -> None:
        # Missing is always fine: an attempt may have removed it, and only the answer was lost.
        with contextlib.suppress(FileNotFoundError):
            self.fs.rm_file(self.path)


@functools.cache
def open_bucket(scheme: str, name: str) -> Any:
    """The path of the bucket's root, once it is known to exist."""
    _file_system(scheme, name)
    return BucketPath(f"{scheme}://{name}/")
