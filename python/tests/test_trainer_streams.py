"""A stream's epochs under PackedTrainer."""

import pytest
import torch
from datasets import Dataset
from torch.utils.data import IterableDataset

from support import make_rows
from test_trainer import make_trainer, train, with_dropout

pytestmark = pytest.mark.filterwarnings("ignore:in a window of")

# The rows grow longer, so that the first windows misjudge the number of steps.
ROWS = sorted(make_rows(40), key=lambda row: len(row["input_ids"]))
EVERY_ROW = list(range(len(ROWS)))
BY_EPOCH = {"save_strategy": "epoch", "eval_strategy": "epoch"}


class Sized(IterableDataset):
    def __init__(self, empty_rows=0):
        self.rows = ROWS + [{"input_ids": [], "labels": []}] * empty_rows

    def __iter__(self):
        return iter(self.rows)

    def __len__(self):
        return len(self.rows)


def run(directory, stream, checkpoint=None, **arguments):
    options = {"packing_kwargs": {"window": 1}, "eval_dataset": ROWS[:2], "check_isolation": False}
    arguments = {"logging_steps": 1, "gradient_accumulation_steps": 2} | arguments
    trainer = make_trainer("trainer", directory, stream, with_dropout(), 48, arguments, **options)
    return train(trainer, checkpoint)


def logged(result, name):
    return {log["step"]: log[name] for log in result["state"].log_history if name in log}


def epoch_ends(result):
    """Return the step at which each whole epoch ended, checking that it had every row once."""
    ends, rows = [], []
    for step, own in result["steps"].items():
        if len(rows := rows + own) >= len(ROWS):
            assert sorted(rows) == EVERY_ROW
            ends, rows = [*ends, step + 1], []
    return ends


def test_epoch_strategies_act_at_the_end_of_each_pass(tmp_path):
    stream = Dataset.from_list(ROWS).to_iterable_dataset(2)
    whole = run(tmp_path, stream, max_steps=20, **BY_EPOCH)
    first, *others = steps = sorted({*epoch_ends(whole), 20})
    assert len(others) >= 2
    assert list(logged(whole, "eval_loss")) == steps
    assert {path.name for path in tmp_path.iterdir()} == {f"checkpoint-{step}" for step in steps}
    assert logged(whole, "epoch")[first] == 1
    checkpoint = tmp_path / f"checkpoint-{first}"
    resumed = run(tmp_path / "again", stream, checkpoint, max_steps=20, **BY_EPOCH)
    assert torch.equal(resumed["weights"], whole["weights"])


def test_a_stream_with_a_length_trains_for_its_epochs_and_its_schedule_ends_with_them(tmp_path):
    whole = run(tmp_path, Sized(), learning_rate=0.01)
    first, last = epoch_ends(whole)
    assert (whole["state"].global_step, whole["state"].max_steps) == (last, last)
    assert whole["state"].epoch == 2
    rates = logged(whole, "learning_rate")
    assert rates[1] == 0.01
    assert min(rates.values()) == rates[last] == pytest.approx(0.01 / last)
    for step in 2, first, last:
        checkpoint = tmp_path / f"checkpoint-{step}"
        resumed = run(tmp_path / "again", Sized(), checkpoint, learning_rate=0.01)
        assert torch.equal(resumed["weights"], whole["weights"])


def test_a_stream_with_a_length_ends_within_an_epoch_or_after_rows_that_give_no_step(tmp_path):
    part = run(tmp_path, Sized(), num_train_epochs=1.5, save_strategy="no")
    assert len(epoch_ends(part)) == 1
    assert part["state"].epoch == pytest.approx(1.5, abs=0.2)
    padded = run(tmp_path, Sized(empty_rows=900), **BY_EPOCH)
    assert list(logged(padded, "eval_loss")) == epoch_ends(padded)
    assert len(epoch_ends(padded)) == 2


def test_a_scheduler_that_the_user_passes_is_left_alone(tmp_path):
    model = with_dropout()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    halving = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)
    arguments = {"logging_steps": 1, "num_train_epochs": 1, "save_strategy": "no"}
    options = {"packing_kwargs": {"window": 1}, "optimizers": (optimizer, halving)}
    result = train(make_trainer("trainer", tmp_path, Sized(), model, 48, arguments, **options))
    rates = list(logged(result, "learning_rate").values())
    assert len(rates) > 2
    assert rates == pytest.approx([0.01 * 0.5**step for step in range(len(rates))])
