"""Writes down where a window lies in a stream. docs/formats.md describes the text."""

import json
import zlib
from dataclasses import asdict, dataclass, field

from lockstep._data.streams.mixer import Account, Run, Tally
from lockstep._data.streams.reader import Reread, ShardId
from lockstep._data.streams.shards import Mark


@dataclass
class Cursor:
    """All that is needed to read a window again, and to go on from it.

    Attributes:
        identity: That of the stream's ``Division``.
        window: Its number in the epoch.
        size: Its samples.
        recent_draws: Those of the latest reads, the older ones counting less.
        recent_load: What those reads gave.
        rows_before: The rows of the epoch's earlier windows.
        steps_before: The steps that were taken before the window's latest plan.
    """

    identity: str
    group_size: int | None
    account: Account
    window: int = 0
    size: int = 0
    recent_draws: float = 0
    recent_load: float = 0
    rows_before: int = 0
    steps_before: int = 0
    runs: dict[ShardId, tuple[Run, Reread]] = field(default_factory=dict)

    def to_text(self) -> str:
        runs = [
            [key, run.start, run.draws, run.ended, *reread]
            for key, (run, reread) in self.runs.items()
        ]
        fields = {**vars(self), "account": asdict(self.account), "runs": runs}
        text = json.dumps(fields, separators=(",", ":"))
        return f"{_checksum(text)} {text}"

    @classmethod
    def from_text(cls, saved: str) -> "Cursor":
        checksum, _, text = saved.partition(" ")
        if not text or checksum != _checksum(text):
            raise ValueError("the state is damaged: 'cursor' does not match its checksum")
        fields = json.loads(text)
        tallies = [Tally(**tally) for tally in fields["account"]["tallies"]]
        runs = {
            ShardId(*key): (Run(start=start, draws=draws, ended=ended), Reread(Mark(*mark), *rows))
            for key, start, draws, ended, mark, *rows in fields["runs"]
        }
        account = Account(**fields["account"] | {"tallies": tallies})
        return cls(**fields | {"account": account, "runs": runs})


def _checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode(errors='replace')):08x}"
