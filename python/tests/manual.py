"""Lists the manual's Markdown pages, and reads their fenced blocks."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
GUIDES = ["README.md", *(f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md")))]
TUTORIALS = [f"docs/tutorials/{path.name}" for path in sorted(ROOT.glob("docs/tutorials/*.md"))]


class Block(NamedTuple):
    info: str  # What follows the opening fence, such as `python title="train.py"`.
    text: str


def read_blocks(markdown):
    return [
        Block(*found) for found in re.findall(r"^```([^\n]*)\n(.*?)^```", markdown, re.S | re.M)
    ]
