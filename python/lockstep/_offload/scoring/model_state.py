"""Notices when a call has changed a model in a way that another call could see."""

import operator
from collections.abc import Mapping
from itertools import chain
from typing import Any

from torch import nn

from lockstep._upstream.torch.modules import hook_tables, member_tables
from lockstep._upstream.transformers_loading import is_transformers_model


class ModelState:
    """Compares a model with a snapshot of its attributes, members and forward hooks.

    A call may change a model for its own duration. PEFT, for example, switches adapters off by an
    attribute, parametrizes experts, and passes the names of adapters through hooks. No other call
    may run until such a change is undone. Who made the change does not matter.
    """

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        configs = [module.config for module in modules if is_transformers_model(module)]
        self._attributes = [vars(owner) for owner in (*modules, *configs)]
        self._tables: list[Mapping[Any, Any]] = []
        for module in modules:
            self._tables += [*member_tables(module), *hook_tables(module)]
        self.take_snapshot()

    def take_snapshot(self) -> None:
        """Accept the model's present state as the one that all calls expect."""
        self._saved_attributes = [dict(attributes) for attributes in self._attributes]
        # Most tables are empty, and it is much quicker to check only that they still are.
        self._empty_tables = [table for table in self._tables if not table]
        self._filled_tables = [table.values() for table in self._tables if table]
        self._saved_entries = self._entries()

    def is_unchanged(self) -> bool:
        """Report whether the model equals the snapshot. This runs before every pause."""
        if any(self._empty_tables):
            return False
        entries, saved = self._entries(), self._saved_entries
        if len(entries) != len(saved) or not all(map(operator.is_, entries, saved)):
            return False
        try:
            # Dictionaries compare values by identity first, so an untouched tensor is not read.
            return self._attributes == self._saved_attributes
        except (RuntimeError, ValueError):  # A replaced tensor or array has no single truth value.
            return False

    def _entries(self) -> list[Any]:
        return list(chain.from_iterable(self._filled_tables))
