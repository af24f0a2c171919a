"""Reads the table of docs/supported-models.md. Run as a program, it writes that table again."""

import multiprocessing
import os
from collections import Counter

os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")

from support import ROOT
from zoo import causal_kinds
from zoo_results import NOT_BUILT, PACKS, PADDED, REFUSED, SHARES, results_of

PAGE = ROOT / "docs" / "supported-models.md"
GENERATED = "<!-- `make models-table` writes everything below this line. -->\n"
OUTCOMES = SHARES, PACKS, PADDED, REFUSED, NOT_BUILT


def row_of(kind):
    """Train a model both ways, and return its cells in the table."""
    try:
        results = results_of(kind)
    except AssertionError as error:
        raise AssertionError(f"{kind} has failed its test") from error
    worst_first = sorted(results, key=lambda result: result.outcome == SHARES)
    note = next((result.note for result in worst_first if result.note), "")
    return [f"`{kind}`", *(result.outcome for result in results), note]


def documented_rows():
    """Return the cells of each model in the page's table."""
    lines = (line for line in generated_text().splitlines() if line.startswith("| `"))
    rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return {row[0].strip("`"): row for row in rows}


def generated_text():
    return PAGE.read_text().partition(GENERATED)[2]


def text_of(rows):
    counts = [Counter(row[column] for row in rows) for column in (1, 2)]
    totals = [[outcome, *(str(count[outcome]) for count in counts)] for outcome in OUTCOMES]
    ways = "Loader", "`pack_model`"
    return (
        f"\n{table(['Result', *ways], totals)}"
        f"\n## Each model\n\n{table(['Model type', *ways, 'Note'], rows)}"
    )


def table(header, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        text = text_of(pool.map(row_of, sorted(causal_kinds()), chunksize=1))
    PAGE.write_text(PAGE.read_text().partition(GENERATED)[0] + GENERATED + text)
