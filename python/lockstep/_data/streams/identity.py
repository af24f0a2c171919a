"""Tells shards apart without reading their rows, even after their directory has been moved.

Saved states hold these hashes, so a change to any of them needs a new version of the state.
"""

import hashlib
import os
import posixpath
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

_EDGE_BYTES = 4096  # how much is read at each end of a local file
_THREADS = 16  # files are sampled in parallel, to hide the latency of a network file system


class Identity(NamedTuple):
    """What is known of a shard without reading its rows.

    Attributes:
        content: A hash that stays the same when the dataset's directory is moved.
        origin: A hash that is the same on two ranks only if they certainly have the same shard.
        file: The shard's path below the directory that all shards share, if the shard is a file.
    """

    content: str
    origin: str
    file: str = ""

    @classmethod
    def of_all(cls, identities: Sequence["Identity"]) -> "Identity":
        """Return the identity of several shards that are read as one."""
        contents = [each.content for each in identities]
        origins = [each.origin for each in identities]
        return cls(short_hash(contents), short_hash(origins))


def short_hash(value: Any) -> str:
    """Return a hash of a value's ``repr``."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def identify(
    shards: list[list[Any]], describe: Callable[[Any], tuple[Any, Any] | None]
) -> list[Identity]:
    """Return the identities of the shards of one dataset.

    A local file is known by its relative path, its size and the bytes at both ends. A remote file
    is known by its relative path alone, because opening every file would take too long.

    Args:
        shards: For each shard, the arguments that only this shard is read with.
        describe: Returns the content and the origin of an argument that is not plain data.
    """
    arguments = [list(_flatten(each)) for each in shards]
    texts = sorted({value for values in arguments for value in values if isinstance(value, str)})
    samples = _sample_files(texts)
    root = _common_directory([_outer_path(text) for text in texts if "/" in text or samples[text]])

    def relative(text: str) -> str:
        return _outer_path(text).removeprefix(root)

    def content_and_origin(value: Any) -> tuple[Any, Any]:
        if isinstance(value, str):
            return (relative(value), samples[value]), samples[value] or value
        if isinstance(value, int | float | bytes | range | None):
            return value, value
        return describe(value) or (type(value).__name__,) * 2

    identities = []
    for values in arguments:
        pairs = [content_and_origin(value) for value in values]
        content = short_hash([content for content, _ in pairs])
        origin = short_hash([origin for _, origin in pairs])
        files = (v for v in values if isinstance(v, str) and (samples[v] or "://" in v))
        identities.append(Identity(content, origin, relative(next(files, root))))
    return identities


def _common_directory(paths: list[str]) -> str:
    """Return the directory that holds all of some paths or URLs, with its final slash."""
    prefix = posixpath.commonprefix([path[: path.rfind("/") + 1] for path in paths])
    return prefix[: prefix.rfind("/") + 1]


def _sample_files(texts: list[str]) -> dict[str, str | None]:
    """Return the result of ``_sample_file`` for each text."""
    # Each thread gets one task, because a task for each of many files would cost more than reading.
    chunks = [texts[first::_THREADS] for first in range(min(_THREADS, len(texts)))]
    with ThreadPoolExecutor(_THREADS) as pool:
        found = pool.map(lambda chunk: {text: _sample_file(text) for text in chunk}, chunks)
        return {text: sample for samples in found for text, sample in samples.items()}


def _flatten(value: Any) -> Any:
    """Yield the strings, numbers and other objects within nested lists and dicts."""
    if isinstance(value, dict):
        value = sorted(value.items(), key=lambda item: repr(item[0]))
    if isinstance(value, list | tuple):
        for item in value:
            yield from _flatten(item)
    elif isinstance(value, os.PathLike | str):
        yield str(os.fspath(value))
    else:
        yield value.item() if getattr(value, "shape", None) == () else value


def _outer_path(text: str) -> str:
    """Return the path of the archive in a chained URL, such as ``gzip://a.json::/data/a.gz``."""
    return text.rpartition("::")[2].removeprefix("file://")


def _sample_file(text: str) -> str | None:
    """Return a hash of a local file's size and ends, or None if the text names no such file."""
    if not os.path.isfile(path := _outer_path(text)):
        return None
    try:
        with open(path, "rb") as file:
            head, size = file.read(_EDGE_BYTES), file.seek(0, os.SEEK_END)
            file.seek(max(size - _EDGE_BYTES, 0))
            member = text.rpartition("::")[0]
            return short_hash(
                (member, size, hashlib.sha256(head + file.read(_EDGE_BYTES)).digest())
            )
    except OSError:  # reading the shard will report the error, with the shard's name
        return None
