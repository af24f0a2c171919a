"""The first release padded hybrids and rows with images. Its runs go on although those now pack.

``python test_released_padded.py`` writes the states, if the first release is on the path.
"""

import tempfile
from pathlib import Path

import pytest
import torch
import trl
from datasets import Dataset
from transformers import TrainingArguments

import lockstep
import vision
from kinds import tiny

STATES = Path(__file__).parent / "testdata" / "released" / "padded.pt"
COUNT, FIRST, BUDGET = 24, 3, 96  # Only row n has the label FIRST + n.


def hybrid():
    rows = [[100, FIRST + n, *range(100, 102 + 7 * n % 23)] for n in range(COUNT)]
    model = tiny("lfm2", layer_types=["conv", "full_attention"])
    return model, [{"input_ids": ids, "labels": ids} for ids in rows]


def with_images():
    family = vision.qwen()
    rows = [family.row(2, (n % 3, 2), 2 + 7 * n % 23) for n in range(COUNT)]
    for n, row in enumerate(rows):
        row["labels"] = [*[-100] * (len(row["labels"]) - 1), FIRST + n]
        row.update({name: v.tolist() for name, v in row.items() if torch.is_tensor(v)})
    return family.model, rows


def rows_in(batch):
    return [n - FIRST for n in batch["labels"].flatten().tolist() if FIRST <= n < FIRST + COUNT]


class Mixed(lockstep.PackedTrainer, trl.SFTTrainer):
    pass


class LossForPadding(lockstep.PackedTrainer):
    """Its loss is the same on any padded batches, and it fails on packed ones."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        logits = model(inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
        pairs = logits[:, :-1].flatten(0, 1), inputs["labels"][:, 1:].flatten()
        return torch.nn.functional.cross_entropy(*pairs, reduction="sum") / num_items_in_batch


def loader(make, stream=False, **options):
    model, rows = make()
    rows = Dataset.from_list(rows).to_iterable_dataset(2) if stream else rows
    return lockstep.PackedLoader(rows, BUDGET, model=model, **options)


def trainer(make, directory, kind=lockstep.PackedTrainer, **arguments):
    model, rows = make()
    arguments |= {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True}
    arguments |= {"num_train_epochs": 1, "save_only_model": True, "save_steps": 2}
    given = {"model": model, "max_tokens": BUDGET}
    if kind is Mixed:  # The rows were tokenized, and have kept the column that TRL looks for.
        from vision_recipes import processor

        rows = [row | {"images": ["a.png"]} for row in rows]
        given |= {"processing_class": processor("qwen"), "data_collator": lockstep.PackedCollator()}
        given["packing_kwargs"] = {"ignore_columns": ["images"]}
    given["args"] = (trl.SFTConfig if kind is Mixed else TrainingArguments)(directory, **arguments)
    return kind(train_dataset=Dataset.from_list(rows), **given)


def trained_rows(trainer, checkpoint=None):
    seen, step = [], trainer.training_step

    def record(model, inputs, *args):
        seen.extend(rows_in(inputs))
        return step(model, inputs, *args)

    trainer.training_step = record
    trainer.train(checkpoint)
    return seen


LOADERS = {
    "hybrid": lambda: loader(hybrid),
    "stream": lambda: loader(hybrid, stream=True, window=2),
    "measured cost": lambda: loader(hybrid, cost="measured"),
    "images": lambda: loader(with_images),
}
TRAINERS = {
    "trainer": (hybrid, lockstep.PackedTrainer),
    "loss for padding": (hybrid, LossForPadding),
    "tokenized images": (with_images, Mixed),
}


@pytest.mark.parametrize("name", LOADERS)
def test_a_loader_serves_the_other_samples_packed(name):
    saved, resumed = torch.load(STATES, weights_only=True)[name], LOADERS[name]()
    resumed.load_state_dict(saved["state"])
    batches = list(resumed)
    assert not any("attention_mask" in batch for batch in batches)
    assert sorted(saved["seen"] + [n for b in batches for n in rows_in(b)]) == list(range(COUNT))


@pytest.mark.parametrize("name", TRAINERS)
def test_a_trainer_trains_on_the_other_samples(name, tmp_path):
    make, kind = TRAINERS[name]
    saved, resumed = torch.load(STATES, weights_only=True)[name], trainer(make, tmp_path, kind)
    resumed.model.save_pretrained(checkpoint := tmp_path / "checkpoint-2")
    (checkpoint / "trainer_state.json").write_text(saved["trainer"])
    torch.save(saved["state"], checkpoint / "lockstep_state.pt")
    assert sorted(saved["seen"] + trained_rows(resumed, str(checkpoint))) == list(range(COUNT))


if __name__ == "__main__":
    states = {}
    for name, new in LOADERS.items():
        batches = iter(first := new())
        seen = [next(batches) for _ in range(3)]
        assert all("attention_mask" in batch for batch in seen)
        states[name] = {"seen": [n for b in seen for n in rows_in(b)], "state": first.state_dict()}
    for name, (make, kind) in TRAINERS.items():
        with tempfile.TemporaryDirectory() as directory:
            seen = trained_rows(trainer(make, directory, kind, max_steps=2))
            checkpoint = Path(directory, "checkpoint-2")
            states[name] = {"seen": seen, "state": torch.load(checkpoint / "lockstep_state.pt")}
            states[name]["trainer"] = (checkpoint / "trainer_state.json").read_text()
    torch.save(states, STATES)
