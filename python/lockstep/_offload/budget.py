"""Reads a budget, in the spellings that ``lockstep offload --budget`` takes."""

import numbers
import re
from fractions import Fraction

_NUMBER = r"[0-9]{1,20}(?:\.[0-9]{1,20})?(?:E\+?[0-9]{1,2})?"
_SIZE = re.compile(rf"({_NUMBER}) ?(?:([KMGT])(I?)(B?)|B?)")


def parse_budget(budget: int | str) -> int:
    """Return the bytes in a number, or in a size such as ``"2GiB"`` or ``"500MB"``."""
    size = 0
    hint = "give a number of bytes, or a string such as '2GiB' or '500MB'"
    if isinstance(budget, str) and (found := _SIZE.fullmatch(budget.strip().upper())):
        number, prefix, binary, unit = found.groups()
        if prefix and not (binary or unit):
            stem = number + prefix
            hint = f"say '{stem}iB' for powers of 1024, or '{stem}B' for powers of 1000"
        else:
            power = "KMGT".index(prefix) + 1 if prefix else 0
            size = int(Fraction(number) * (1024 if binary else 1000) ** power)
    elif isinstance(budget, numbers.Real) and 0 < float(budget) < float("inf"):
        size = int(budget)
    if size < 1:
        raise ValueError(f"budget is {budget!r}, which is not a size\nhint: {hint}")
    return size
