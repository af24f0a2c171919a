"""Moves weights from one sharding to another. Its words are those of the Go package ``reshard``.

``pieces`` reads what each rank has, ``matching`` pairs that up on the first rank, ``program``
has the binary plan it, and ``executor`` carries out one rank's share over a ``link``.
"""

from lockstep._weightsync.sync import WeightSync as WeightSync
