"""Tells shards apart, wherever their directory has been moved to."""

import hashlib
import os
import posixpath
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

_EDGE = 4096  # bytes that are read at each end of a local file
_THREADS = 16  # which hide the latency of a network file system


class Identity(NamedTuple):
    """What is known of a shard without reading its rows. All but ``file`` are hashes.

    Attributes:
        content: Stays the same when the dataset's directory is moved.
        origin: Is the same on two ranks only if they certainly have the same shard.
        file: Its path below the directory that all shards share, if it is a file.
    """

    content: str
    origin: str
    file: str = ""

    @classmethod
    def of_all(cls, identities: Sequence["Identity"]) -> "Identity":
        """Return the identity of several shards that are read as one."""
        contents, origins = [each.content for each in identities], [e.origin for e in identities]
        return cls(short_hash(contents), short_hash(origins))


def short_hash(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def identify(
    shards: list[list[Any]], describe: Callable[[Any], tuple[Any, Any] | None]
) -> list[Identity]:
    """Return the identities of the shards of one dataset.

    A local file is known by its relative path, its size and the bytes at both ends. A remote file
    is known by its relative path alone, since opening each would take too long.

    Args:
        shards: For each shard, the arguments that its reader is given for it alone.
        describe: Returns the content and the origin of an argument that is not plain data.
    """
    leaves = [list(_flatten(arguments)) for arguments in shards]
    texts = sorted({leaf for own in leaves for leaf in own if isinstance(leaf, str)})
    with ThreadPoolExecutor(_THREADS) as pool:
        shares = [texts[first::_THREADS] for first in range(min(_THREADS, len(texts)))]
        found = pool.map(lambda share: {text: _sample_file(text) for text in share}, shares)
        samples = {text: sample for share in found for text, sample in share.items()}
    paths = [_outer_path(text) for text in texts if "/" in text or samples[text]]
    root = posixpath.commonprefix([path[: path.rfind("/") + 1] for path in paths])
    root = root[: root.rfind("/") + 1]

    def relative(text: str) -> str:
        return _outer_path(text).removeprefix(root)

    def known(leaf: Any) -> tuple[Any, Any]:
        if isinstance(leaf, str):
            return (relative(leaf), samples[leaf]), samples[leaf] or leaf
        if isinstance(leaf, int | float | bytes | range | None):
            return leaf, leaf
        return describe(leaf) or (type(leaf).__name__,) * 2

    identities = []
    for own in leaves:
        pairs = [known(leaf) for leaf in own]
        files = (leaf for leaf in own if isinstance(leaf, str) and (samples[leaf] or "://" in leaf))
        content, origin = (short_hash([pair[side] for pair in pairs]) for side in (0, 1))
        identities.append(Identity(content, origin, relative(next(files, root))))
    return identities


def _flatten(value: Any) -> Any:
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
            head, size = file.read(_EDGE), file.seek(0, os.SEEK_END)
            file.seek(max(size - _EDGE, 0))
            member = text.rpartition("::")[0]
            return short_hash((member, size, hashlib.sha256(head + file.read(_EDGE)).digest()))
    except OSError:  # reading the shard will report this with its place
        return None
