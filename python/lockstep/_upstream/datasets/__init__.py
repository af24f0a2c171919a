"""Private names of Hugging Face datasets. Tested with datasets 5.0 and 5.2.

An ``IterableDataset`` is a tree of private "examples iterables", with one node for each call such
as ``map`` or ``shuffle``. Lockstep needs that tree, because the public interface cannot divide or
resume a stream exactly. ``shard`` changes which rows ``skip``, ``take`` and a mixture yield, and
``state_dict`` loses the rows in a shuffle buffer.

``steps`` translates the tree into plain descriptions, ``execution`` runs parts of the tree, and
``map_style`` reads the private attributes of a map-style ``Dataset``.
"""
