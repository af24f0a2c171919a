"""Calls a planner, and puts what it says in the caller's words."""

import contextlib
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from lockstep._planner.connection import KEPT, Buffers, Connection

# The options whose keyword is not the name of their field in snake case.
_KEYWORDS = {"Ranks": "num_replicas", "Accum": "gradient_accumulation_steps"}


@dataclass(frozen=True)
class Answer:
    """``warnings`` are keyed by what each is about, such as "filler"."""

    output: bytes
    summary: Any
    warnings: dict[str, str]


def ask(
    call: str,
    options: Mapping[str, Any],
    data: Buffers,
    *,
    row: Callable[[int], int] = int,
    hint: str = "",
    kept: bool = False,
) -> Answer:
    """Return a planner's answer, or raise its refusal as a ValueError.

    Args:
        options: By the names of the planner's fields. The caller must have a keyword for each.
        row: Gives the caller's number for a row of the input.
        hint: Replaces a hint that names an option which the caller lacks.
        kept: Whether to use the process that stays. Others give their memory back by ending.
    """
    with contextlib.nullcontext(KEPT) if kept else contextlib.closing(Connection()) as planner:
        answer, output = planner.exchange({"call": call, "options": options}, data)

    def words(parts: list[Any]) -> str:
        return "".join(part if isinstance(part, str) else _word(part, row) for part in parts)

    if "error" in answer:
        fix = answer.get("hint", [])
        named = {part["option"] for part in fix if isinstance(part, dict) and "option" in part}
        hint = words(fix) if named <= options.keys() else hint
        raise ValueError(words(answer["error"]) + (f"\nhint: {hint}" if hint else ""))
    warnings = {each["about"]: words(each["text"]) for each in answer.get("warnings", [])}
    return Answer(output, answer.get("summary"), warnings)


def _word(term: Mapping[str, Any], row: Callable[[int], int]) -> str:
    if "row" in term:
        return f"row {row(term['row'])}"
    field = term["option"]
    keyword = _KEYWORDS.get(field) or "_".join(re.findall("[A-Z][a-z]*", field)).lower()
    if "values" not in term:
        return keyword
    *others, last = map(repr, term["values"])
    return f"{keyword}={', '.join(others)} or {last}" if others else f"{keyword}={last}"


def solve(call: str, options: Mapping[str, Any], problem: str) -> Any:
    """Return the plan for a problem, both in JSON."""
    return json.loads(ask(call, options, [problem.encode()]).output)


def bytes_in(name: str, size: Any) -> int:
    """Return the bytes in an argument that is a number, or a size such as ``"2GiB"``."""
    hint = "give a number of bytes, or a size such as '2GiB' or '500MB'"
    try:
        text = size if isinstance(size, str) else str(int(size))
        if count := int(ask("size", {}, [text.encode()]).output):
            return count
    except (TypeError, OverflowError):
        pass
    except ValueError as error:
        hint = str(error) if isinstance(size, str) else hint
    raise ValueError(f"{name} is {size!r}, which is not a size\nhint: {hint}")
