"""The arguments of every entry point, validated once."""

import json
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, lru_cache
from typing import Any, Literal

from lockstep._data.arrays import MAX_LENGTH
from lockstep._errors import InputError
from lockstep._model.cost import Cost
from lockstep._model.info import ModelInfo
from lockstep._model.sizes import BatchSizes
from lockstep._planner import ask

Layout = Literal["packed", "padded"]
TooLong = Literal["error", "truncate", "drop", "split"]
Attention = Literal["quadratic", "linear"]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The arguments that shape the batches. All ranks must have the same settings.

    Make settings with ``Settings.of``. A field that is not listed here is the argument of
    ``PackedLoader`` with the same name.

    Attributes:
        is_one_step: Whether all samples make one step. The fields about epochs and long rows then
            have no effect.
        sizes: The sizes among which the planner chooses each batch of one step. Without them, a
            step has as few batches as will do.
        layout: The layout that is planned. The model's check may change it, unless it is fixed.
        layout_is_fixed: Whether the user has asked for the layout.
        has_groups: Whether some rows must share a batch.
        measures_cost: Whether ``cost`` is to be replaced by a measurement of the model.
    """

    max_tokens: int
    num_replicas: int
    is_one_step: bool = False
    sizes: BatchSizes | None = None
    seed: int = 0
    gradient_accumulation_steps: int = 1
    shuffle: bool = True
    drop_last: bool = False
    too_long: str = "error"
    align: int = 1
    max_samples: int | None = None
    max_length: int | None = None
    layout: Layout = "packed"
    layout_is_fixed: bool = False
    cost: Cost = field(default_factory=Cost)
    measures_cost: bool = False
    group_size: int | None = None
    has_groups: bool = False
    share_prefixes: bool = False
    divide_groups: bool = False
    context_parallel: bool = False
    check_isolation: bool = True
    window: int | None = None
    divided: Any = None
    stateful: bool | None = None

    @classmethod
    def of(
        cls,
        models: Sequence[ModelInfo] = (),
        *,
        groups: Any = None,
        layout: Layout | None = None,
        cost: Cost | None = None,
        hidden_size: int | None = None,
        attention: Attention | None = None,
        **arguments: Any,
    ) -> "Settings":
        """Validate an entry point's arguments, and fill in what they leave to the models."""
        given = cls(**arguments)
        if given.is_one_step and isinstance(sizes := arguments["max_tokens"], BatchSizes):
            given = replace(given, max_tokens=sizes.max_tokens, sizes=sizes)
        if groups is not None and given.group_size is not None:
            raise ValueError("pass only one of groups and group_size")
        has_groups = groups is not None or given.group_size is not None
        has_budget = given.max_tokens is not None or not given.is_one_step
        num_replicas = as_integer("num_replicas", given.num_replicas, 1)
        settings = replace(
            given,
            max_tokens=as_integer("max_tokens", given.max_tokens, 1) if has_budget else MAX_LENGTH,
            num_replicas=num_replicas,
            seed=as_integer("seed", given.seed, most=2**64 - 1),
            gradient_accumulation_steps=as_integer(
                "gradient_accumulation_steps", given.gradient_accumulation_steps, 1
            ),
            shuffle=bool(given.shuffle),
            drop_last=bool(given.drop_last),
            too_long=str(given.too_long),
            align=as_integer("align", given.align, 1),
            max_samples=as_limit("max_samples", given.max_samples),
            max_length=as_limit("max_length", given.max_length) or _context(models, given),
            layout=as_layout(layout) or "packed",
            layout_is_fixed=layout is not None,
            cost=_cost(models, cost, hidden_size, attention),
            group_size=as_limit("group_size", given.group_size),
            has_groups=has_groups,
            share_prefixes=bool(given.share_prefixes),
            divide_groups=bool(given.divide_groups) and has_groups,
            context_parallel=bool(given.context_parallel) and num_replicas > 1,
            check_isolation=bool(given.check_isolation),
            window=as_limit("window", given.window),
        )
        if given.is_segmented:
            _refuse_unfit_for_segments(settings, has_model=bool(models))
        _limits(settings._all_options())  # The planner validates the rest.
        return settings

    @property
    def is_segmented(self) -> bool:
        """Whether a sample's tokens may lie apart, in several segments."""
        return self.share_prefixes or self.context_parallel

    @property
    def shares_by_batch(self) -> bool:
        """Whether prefixes are found as each batch is read, and not before it is planned."""
        return self.share_prefixes and not (self.has_groups or self.is_one_step)

    @cached_property
    def limit(self) -> int:
        """The most tokens in a sample, or in a piece of a row."""
        return int(_limits(self._all_options())["limit"])

    def facts(self) -> dict[str, Any]:
        """Return the fields by name, for ranks to compare."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def options(self) -> dict[str, Any]:
        """Return the options of the planner, under the names of their Go fields."""
        options: dict[str, Any] = {
            "MaxTokens": self.max_tokens,
            "Ranks": self.num_replicas,
            "Align": self.align,
            "MaxSamples": self.max_samples,
            "Layout": self.layout,
            "Cost": self.cost._options(),
            "ContextParallel": self.context_parallel,
            "DivideGroups": self.divide_groups,
        }
        if self.sizes:
            ranges = [{"Tokens": r.tokens, "Slowdown": r.slowdown} for r in self.sizes.ranges]
            options.update(Sizes=ranges, Overhead=self.sizes.overhead)
        of_epochs = {
            "Seed": self.seed,
            "Accum": self.gradient_accumulation_steps,
            "Order": "shuffled" if self.shuffle else "given",
            "DropLast": self.drop_last,
            "TooLong": self.too_long,
            "MaxLength": self.max_length,
        }
        return options if self.is_one_step else options | of_epochs

    def _all_options(self) -> str:
        return json.dumps(self.options() | {"HasGroups": self.has_groups})


@lru_cache(maxsize=256)
def _limits(options: str) -> Any:
    """Return what the planner derives from its options alone. The options are in JSON."""
    return ask("limits", json.loads(options), [], kept=True).result


def _context(models: Sequence[ModelInfo], given: Settings) -> int | None:
    """Return the default of ``max_length``, which is the shortest context of the models.

    With ``too_long="error"``, the context binds only a model that cannot run past it.
    """
    if given.is_one_step:
        return None
    limits = [m.context for m in models if given.too_long != "error" or m.has_position_table]
    return min(filter(None, limits), default=None)


def _cost(
    models: Sequence[ModelInfo], cost: Cost | None, hidden_size: int | None, attention: str | None
) -> Cost:
    has_shorthand = hidden_size is not None or attention is not None
    if cost is not None:
        if not isinstance(cost, Cost):
            raise TypeError(f"cost is {cost!r}, but must be a lockstep.Cost")
        if has_shorthand:
            raise ValueError("pass either cost, or hidden_size and attention")
        return cost
    if models and models[0].core and not has_shorthand:
        return Cost._default_for(models[0].core.config)
    # The planner knows what the shorthands mean, and what the cost is without any of them.
    shorthands = {"HiddenSize": as_limit("hidden_size", hidden_size), "Attention": attention}
    terms = _limits(json.dumps({"MaxTokens": 1, "Ranks": 1, **shorthands}, default=str))["cost"]
    return Cost(**{each.name: terms.get(each.name.title(), 0) for each in fields(Cost)})


def _refuse_unfit_for_segments(settings: Settings, has_model: bool) -> None:
    name = "share_prefixes" if settings.share_prefixes else "context_parallel"
    if not has_model:
        raise InputError(f"{name} needs hooks on the model", "pass model=model")
    if settings.align > 1 or settings.layout == "padded":
        other = "align" if settings.align > 1 else "layout='padded'"
        raise InputError(f"{name} cannot go with {other}", "leave one of them out")


def as_integer(name: str, value: Any, least: int = 0, most: int = 2**63 - 1) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}, but must be an integer") from None
    if not least <= number <= most:
        bound = f"at least {least}" if number < least else f"at most {most:,}"
        raise ValueError(f"{name} is {number}, but must be {bound}")
    return number


def as_limit(name: str, value: Any) -> int | None:
    """Return a positive integer, or None for no limit."""
    return None if value is None else as_integer(name, value, 1)


def as_names(name: str, value: Sequence[str]) -> tuple[str, ...]:
    if isinstance(value, str):
        raise TypeError(f"{name} must be a list of names, such as [{value!r}]")
    return tuple(value)


def as_layout(value: Layout | None) -> Layout | None:
    if value not in (None, "packed", "padded"):
        raise ValueError(f"layout must be 'packed' or 'padded', not {value!r}")
    return value
