"""Reads a budget."""

import numbers
import re
from fractions import Fraction

_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]{1,20})?) ?(?:([KMGT])(I?)B|B)?", re.IGNORECASE)


def parse_budget(budget: int | str) -> int:
    """Return the bytes in a number, or in a size such as ``"2GiB"`` or ``"500MB"``."""
    size = Fraction(0)
    if isinstance(budget, str):
        if found := _SIZE.fullmatch(budget.strip()):
            number, prefix, binary = found.groups()
            power = "KMGT".index(prefix.upper()) + 1 if prefix else 0
            size = Fraction(number) * (1024 if binary else 1000) ** power
    elif isinstance(budget, numbers.Real) and 0 < float(budget) < float("inf"):
        size = Fraction(int(budget))
    if size < 1:
        raise ValueError(
            f"budget is {budget!r}, which is not a size\n"
            "hint: give a number of bytes, or a string such as '2GiB' or '500MB'"
        )
    return int(size)
