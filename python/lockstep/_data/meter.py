"""Totals by which ``lockstep run`` tells heavy batches from slow loading and from a slow machine.

The launcher's observer reads ``totals`` if this module has been imported.
"""

totals = {"seconds": 0.0, "elapsed": 0.0, "own": 0.0, "mean": 0.0, "most": 0.0}


def count_step(costs: list[int], rank: int, seconds: float, elapsed: float) -> None:
    """Add one step to the totals.

    Args:
        costs: Each rank's modelled cost in the step.
        seconds: How long the training loop waited for the step's batches.
        elapsed: How long the whole step took.
    """
    totals["seconds"] += seconds
    totals["elapsed"] += elapsed
    totals["own"] += costs[rank]
    totals["mean"] += sum(costs) / len(costs)
    totals["most"] += max(costs)
