"""Writes a safetensors file one part at a time. The safetensors library needs all parts at once."""

import errno
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from lockstep._offload.checkpoint.listing import DTYPES, HEADER_SIZE_BYTES

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
# The values start at a multiple of this, as a tensor in memory does.
_ALIGNMENT = 64


class TensorFile:
    """A file that takes the place of ``path`` only when it is complete.

    Until then it has a hidden name, which the next attempt to write the same path reuses.

    Args:
        layouts: For each name, a tensor with the shape and dtype to write, usually a meta tensor.

    Raises:
        OSError: If the disk has no room for the whole file.
    """

    def __init__(
        self, path: Path, layouts: Mapping[str, torch.Tensor], metadata: Mapping[str, str]
    ) -> None:
        if path.is_dir():
            raise IsADirectoryError(f"{path} is a directory\nhint: give the name of a file in it")
        self._path, self._draft = path, path.with_name(f".{path.name}.partial")
        entries: dict[str, Any] = {}
        size = 0
        # With the widest elements first, every tensor is aligned for its dtype.
        for name, like in sorted(layouts.items(), key=lambda item: -item[1].dtype.itemsize):
            span, size = [size, size + like.nbytes], size + like.nbytes
            entries[name] = {
                "dtype": _DTYPE_NAMES[like.dtype],
                "shape": like.shape,
                "data_offsets": span,
            }
        header = json.dumps({"__metadata__": metadata, **entries}).encode()
        header += b" " * (-(HEADER_SIZE_BYTES + len(header)) % _ALIGNMENT)
        header = len(header).to_bytes(HEADER_SIZE_BYTES, "little") + header
        self._starts = {name: len(header) + e["data_offsets"][0] for name, e in entries.items()}
        self._size = len(header) + size

        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = self._draft.open("wb")
        with self._removing_on_error():
            os.posix_fallocate(self._file.fileno(), 0, self._size)
            self._file.write(header)

    def write(self, name: str, values: torch.Tensor, start: int = 0) -> None:
        """Write the elements of a tensor from the index ``start`` on, in row-major order."""
        with self._removing_on_error():
            self._file.seek(self._starts[name] + start * values.dtype.itemsize)
            flat = values.detach().cpu().contiguous().view(-1)
            self._file.write(flat.view(torch.uint8).numpy().data)

    def finish(self) -> None:
        """Put the file in place, so that it survives even a loss of power."""
        with self._removing_on_error():
            self._file.close()
            flush(self._draft)
            self._draft.replace(self._path)
        flush(self._path.parent)

    def abandon(self) -> None:
        """Remove the file unless it is finished."""
        with suppress(OSError):  # Closing writes what is buffered, which may fail again.
            self._file.close()
        self._draft.unlink(missing_ok=True)

    @contextmanager
    def _removing_on_error(self) -> Iterator[None]:
        hint = "free space there or save elsewhere; any earlier file of that name is unchanged"
        with naming_full_disk(self._path.parent, self._size, self._path.name, hint):
            try:
                yield
            except BaseException:
                self.abandon()
                raise


@contextmanager
def naming_full_disk(directory: Path, size: int, purpose: str, hint: str) -> Iterator[None]:
    """Turn the error of a full disk into one that says what the space was for."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        free = shutil.disk_usage(directory).free
        raise OSError(
            error.errno,
            f"{directory} has no room for {size:,} bytes of {purpose} "
            f"({error.strerror}; {free:,} bytes are free)\nhint: {hint}",
        ) from None


def flush(path: Path) -> None:
    """Make a file, or the names in a directory, survive a loss of power."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
