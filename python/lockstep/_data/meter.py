"""Totals by which ``lockstep run`` tells heavy batches from slow loading and from a slow machine.

Its observer reads ``totals`` if this module has been imported.
"""

from lockstep._data.plans.window import Epoch

totals = {"seconds": 0.0, "elapsed": 0.0, "own": 0.0, "mean": 0.0, "most": 0.0}


def count_step(epoch: Epoch, step: int, rank: int, seconds: float, elapsed: float) -> None:
    """Add a step's modelled costs, how long the loop waited for its batches, and its whole time."""
    costs = epoch.costs(step)
    totals["seconds"] += seconds
    totals["elapsed"] += elapsed
    totals["own"] += float(costs[rank])
    totals["mean"] += float(costs.mean())
    totals["most"] += float(costs.max())
