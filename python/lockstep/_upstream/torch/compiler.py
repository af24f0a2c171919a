"""Private names of torch.compile. Tested with torch 2.6 to 2.16."""

import sys
from typing import Any


def uncompiled(value: Any) -> Any:
    """Return the module that ``torch.compile`` has wrapped, or any other value as it is."""
    dynamo = sys.modules.get("torch._dynamo")  # Nothing has been compiled unless it is imported.
    return value._orig_mod if dynamo and isinstance(value, dynamo.OptimizedModule) else value
