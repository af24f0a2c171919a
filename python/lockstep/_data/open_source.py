"""Chooses the source for a loader's dataset. No later stage asks which kind it has."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import ArrayLike
from torch.utils.data import IterableDataset

from lockstep._data.ranks import Ranks
from lockstep._data.rows.format import Format
from lockstep._data.settings import Settings
from lockstep._data.sources import Source
from lockstep._data.sources.indexed import IndexedSource
from lockstep._data.streams.source import StreamSource
from lockstep._distributed import agreement
from lockstep._errors import InputError

_HINTS = {
    "lengths": "leave it out; lengths are counted as rows are read",
    "groups": "have the stream yield each group's rows together, and pass group_size",
}


def open_source(
    dataset: Any,
    format: Format,
    settings: Settings,
    ranks: Ranks,
    lengths: ArrayLike | str | None,
    groups: ArrayLike | str | None,
    loading: Mapping[str, Any],
) -> Source:
    """Return the source of a dataset or a stream. All ranks must call this together.

    Args:
        loading: The arguments of DataLoader that say how workers read.
    """
    if isinstance(dataset, IterableDataset):
        _refuse("a map-style dataset", lengths=lengths, groups=groups)
        return StreamSource(dataset, format, settings, ranks, loading)

    window, divided, stateful = settings.window, settings.divided, settings.stateful
    _refuse("an IterableDataset", window=window, divided=divided, stateful=stateful)
    with agreement(ranks.group) as facts:
        source = IndexedSource(dataset, format, settings, lengths, groups)
        facts.update(source.preview(settings).problem.facts())
    return source


def _refuse(only_for: str, **arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise InputError(f"{name} is only for {only_for}", _HINTS.get(name, "leave it out"))
