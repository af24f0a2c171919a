"""Takes a Hugging Face ``IterableDataset`` apart into components, shards and functions.

``structure`` finds the shards, ``stores`` reads them, and ``functions`` runs the user's steps on
each block of rows. ``definition`` and ``identities`` say what ranks and saved states compare.
"""

from lockstep._data.streams.huggingface.structure import take_apart

__all__ = ["take_apart"]
