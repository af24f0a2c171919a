"""Encodes a message as its difference from the message that was sent in the last run.

Bytes are compared in pairs, whatever the dtype. A delta has four fields:

1. A hash of the new message.
2. For each block of 65,536 pairs, how many pairs have changed, as a uint32.
3. For each changed pair, its index in its block, as a uint16.
4. For each changed pair, its new value.

So a change takes four bytes. A receiver applies the delta to whatever weights it has, and the hash
shows whether the result is the sender's message. No version number has to be trusted.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

_BLOCK_BITS = 16
_HASH_BYTES = 16

_SAMPLE_STEP = 509
"""One pair in this many is sampled to estimate the share of changes. A prime step does not keep
hitting the same columns of a matrix."""

# The time that a delta costs its sender and receiver together, for each byte of the message and for
# each changed pair. Tuned on an AMD EPYC with bench/vllm_sync.py.
_SECONDS_PER_BYTE = 0.3e-9
_SECONDS_PER_CHANGE = 30e-9


@dataclass
class _History:
    """A sample of the last message of one key, and all of that message while deltas are used."""

    sample: NDArray[np.uint16]
    copy: NDArray[np.uint16] | None = None


class Encoder:
    """Makes deltas. It keeps a copy of a message only while deltas are faster than sending whole.

    Args:
        always: Whether to send any delta that is smaller, however fast the network is.
    """

    def __init__(self, always: bool) -> None:
        self._always = always
        self._histories: dict[Hashable, _History] = {}
        self._seconds, self._bytes = 0.0, 0

    def observe(self, seconds: float, nbytes: int) -> None:
        """Learn the network's speed from a transfer of whole messages."""
        self._seconds, self._bytes = self._seconds + seconds, self._bytes + nbytes

    def forget(self, key: Hashable) -> None:
        self._histories.pop(key, None)

    def encode(self, key: Hashable, data: Bytes) -> Bytes | None:
        """Return a delta against the last message of this key, or None to have it sent whole."""
        if len(data) % 2:
            return None
        new = data.view(np.uint16)
        sample = new[::_SAMPLE_STEP].copy()
        history = self._histories.setdefault(key, _History(sample))
        changed = np.count_nonzero(sample != history.sample) / len(sample)
        history.sample = sample
        if not self._delta_is_faster(float(changed)):
            history.copy = None
            return None
        if history.copy is None:
            history.copy = new.copy()
            return None
        indices = np.flatnonzero(new != history.copy)
        history.copy[indices] = values = new[indices]
        counts = np.bincount(indices >> _BLOCK_BITS, minlength=_blocks(new))
        fields = _hash(data), counts.astype(np.uint32), indices.astype(np.uint16), values
        delta = np.concatenate([field.view(np.uint8) for field in fields])
        return delta if len(delta) < len(data) else None

    def _delta_is_faster(self, changed: float) -> bool:
        """Estimate whether a delta saves time when this share of the pairs has changed."""
        saved = 1 - 2 * changed
        if self._always or not self._bytes:
            return saved > 0
        work = _SECONDS_PER_BYTE + _SECONDS_PER_CHANGE * changed / 2
        return saved * self._seconds / self._bytes > work


def patch(data: Bytes, delta: Bytes) -> bool:
    """Apply a delta in place, and return whether that gave the sender's message."""
    pairs = data.view(np.uint16)
    split = _HASH_BYTES + 4 * _blocks(pairs)
    if len(delta) < split or len(delta) % 4:
        return False
    counts = delta[_HASH_BYTES:split].view(np.uint32)
    offsets, values = delta[split:].view(np.uint16).reshape(2, -1)
    if counts.sum(dtype=np.int64) != len(offsets):
        return False
    indices = np.repeat(np.arange(len(counts)) << _BLOCK_BITS, counts) + offsets
    if indices.max(initial=0) >= len(pairs):
        return False
    pairs[indices] = values
    return np.array_equal(_hash(data), delta[:_HASH_BYTES])


def _blocks(pairs: NDArray[Any]) -> int:
    return -(-len(pairs) >> _BLOCK_BITS)


def _hash(data: Bytes) -> Bytes:
    """Return the 128-bit XXH3, which takes about as long as reading the bytes."""
    import xxhash  # Imported here so that a sync without deltas needs only torch.

    return np.frombuffer(xxhash.xxh3_128_digest(data.data), np.uint8)
