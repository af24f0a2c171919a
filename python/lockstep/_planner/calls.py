"""Calls a planner, and turns what it says into Python's errors and keywords."""

import contextlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lockstep._errors import InputError, Message, RowNumber, TooLongError, text_of
from lockstep._planner.connection import KEPT, Buffers, Connection

# The options whose keyword is not the name of their field in snake case.
_KEYWORDS = {"Ranks": "num_replicas", "Accum": "gradient_accumulation_steps"}


@dataclass(frozen=True)
class Answer:
    """What a planner has answered.

    Attributes:
        output: The bytes of the answer, such as a plan.
        result: The part of the answer that is JSON.
        warnings: Each warning, under a word for what it is about, such as "filler".
    """

    output: bytes
    result: Any
    warnings: dict[str, str]


def ask(call: str, options: Mapping[str, Any], data: Buffers, *, kept: bool = False) -> Answer:
    """Return a planner's answer.

    Args:
        call: The name of the call, from the table in the Go package ``serve``.
        options: The options, under the names of the planner's fields. A hint that names any other
            option is left out, since the caller has no keyword for that option.
        data: The planner's input.
        kept: Whether to use the planner process that keeps running between calls. That saves a
            start, whereas a process of its own gives a large plan's memory back by ending.

    Raises:
        InputError: The planner refused the input.
    """
    with contextlib.nullcontext(KEPT) if kept else contextlib.closing(Connection()) as planner:
        answer, output = planner.exchange({"call": call, "options": options}, data)
    if "error" in answer:
        raise _error(answer, options)
    warnings = {w["about"]: text_of(_message(w["text"])) for w in answer.get("warnings", [])}
    return Answer(output, answer.get("result"), warnings)


def _error(answer: Mapping[str, Any], options: Mapping[str, Any]) -> InputError:
    fix = answer.get("hint", [])
    named = {part["option"] for part in fix if isinstance(part, dict) and "option" in part}
    hint = text_of(_message(fix)) if named <= options.keys() else ""
    parts = _message(answer["error"]), hint, map(_keyword, named)
    if not (details := answer.get("too_long")):
        return InputError(*parts)
    error = TooLongError(*parts)
    error.tokens, error.limit = details["tokens"], details["limit"]
    error.option, error.is_group = _keyword(details["option"]), details["is_group"]
    return error


def _message(parts: list[Any]) -> Message:
    return [part if isinstance(part, str) else _term(part) for part in parts]


def _term(term: Mapping[str, Any]) -> str | RowNumber:
    if "row" in term:
        return RowNumber(term["row"])
    keyword = _keyword(term["option"])
    if "values" not in term:
        return keyword
    *others, last = map(repr, term["values"])
    return f"{keyword}={', '.join(others)} or {last}" if others else f"{keyword}={last}"


def _keyword(field: str) -> str:
    snake_case = "".join(f"_{letter.lower()}" if letter.isupper() else letter for letter in field)
    return _KEYWORDS.get(field) or snake_case.lstrip("_")


def solve(call: str, options: Mapping[str, Any], problem: str) -> Any:
    """Return the plan for a problem. Both are in JSON."""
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
    raise InputError(f"{name} is {size!r}, which is not a size", hint)
