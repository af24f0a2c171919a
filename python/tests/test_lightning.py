"""The manual's LightningModule, alone and on two real ranks."""

import inspect

import datasets
import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loops import fetchers, fit_loop

import lockstep
from forked import fork, join_as_launched
from support import backward_unpacked, make_model, make_rows, manual_code, rows_in, weights

ROWS = make_rows(40)
EVERY_ROW = list(range(40))


def fit(directory, max_tokens=48, checkpoint=None, ranks=1, dataset=ROWS, **options):
    """Return the rows of each epoch's batches, and the final weights."""
    names = {"lightning": lightning, "dataset": dataset, "max_tokens": max_tokens}
    exec("import lockstep\n" + manual_code("docs/frameworks.md", "LightningModule"), names)
    epochs = {}

    class Recording(names["FineTuning"]):
        def training_step(self, batch):
            rows = [] if batch["is_filler"] else rows_in(batch)
            epochs.setdefault(self.current_epoch, []).append(rows)
            return super().training_step(batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.5)

    saving = [
        ModelCheckpoint(directory, "{step}", every_n_train_steps=1, save_top_k=-1),
        ModelCheckpoint(directory, "{epoch}", save_top_k=-1, save_on_train_epoch_end=True),
    ]
    options = {"max_epochs": 3, "accumulate_grad_batches": 2, "callbacks": saving, **options}
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    module = Recording(make_model())
    trainer = lightning.Trainer(accelerator="cpu", devices=ranks, **options, **quiet)
    trainer.fit(module, ckpt_path=checkpoint)
    return epochs, weights(module).tolist()


def flat(*runs):
    return sorted(row for batches in runs for batch in batches for row in batch)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    directory = tmp_path_factory.mktemp("whole")
    return directory, *fit(directory)


def test_each_epoch_has_every_row_in_another_order(whole):
    _, epochs, _ = whole
    assert [flat(epoch) for epoch in epochs.values()] == [EVERY_ROW] * 3
    assert epochs[0] != epochs[1] != epochs[2]


@pytest.mark.parametrize("max_tokens", [48, 26, 150])
@pytest.mark.parametrize("where", ["first epoch", "last batch", "epoch's end", "second epoch"])
def test_a_resumed_run_serves_the_rest_and_then_whole_epochs(whole, tmp_path, where, max_tokens):
    directory, epochs, final = whole
    size = len(epochs[0]) // 2
    step = {"first epoch": size - 2, "second epoch": size + 1}.get(where, size)
    name = "epoch=0" if where == "epoch's end" else f"step={step}"
    resumed, trained = fit(tmp_path, max_tokens, directory / f"{name}.ckpt")
    for number, epoch in epochs.items():
        before = epoch[: max(2 * (step - number * size), 0)]
        assert flat(before, resumed.get(number, [])) == EVERY_ROW
    assert (trained == final) == (max_tokens == 48)


@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_stream_resumes_although_lightning_fetches_ahead(tmp_path, accumulation):
    stream = datasets.Dataset.from_list(ROWS).to_iterable_dataset(3)
    options = {"dataset": stream, "max_epochs": 2, "accumulate_grad_batches": accumulation}
    epochs, final = fit(tmp_path, **options)
    assert [flat(epoch) for epoch in epochs.values()] == [EVERY_ROW] * 2
    size = len(epochs[0]) // accumulation
    for name in "step=1", f"step={size - 1}", f"step={size}", "epoch=0", f"step={size + 1}":
        _, trained = fit(tmp_path / name, checkpoint=tmp_path / f"{name}.ckpt", **options)
        assert trained == final, name


def on_two_ranks(rank, directory):
    join_as_launched(rank, 2)
    options = {"ranks": 2, "strategy": "ddp"}
    return (
        fit(directory / "step", max_steps=1, **options),
        fit(directory, **options),
        fit(directory / "resumed", checkpoint=directory / "step=1.ckpt", **options),
    )


def test_two_ranks_take_the_right_step_and_resume_on_two_or_one(tmp_path):
    steps, wholes, resumed = zip(*fork(2, on_two_ranks, tmp_path), strict=True)
    first_step = [epochs[0] for epochs, _ in steps]
    model = make_model()
    backward_unpacked(model, [ROWS[row] for row in flat(*first_step)])
    torch.optim.SGD(model.parameters(), 0.5).step()
    for _, trained in steps:
        torch.testing.assert_close(torch.tensor(trained), weights(model), rtol=0, atol=1e-6)

    assert [flat(*(epochs[n] for epochs, _ in wholes)) for n in range(3)] == [EVERY_ROW] * 3
    assert [trained for _, trained in resumed] == [trained for _, trained in wholes]
    alone, _ = fit(tmp_path / "alone", checkpoint=tmp_path / "step=1.ckpt")
    assert [flat(*first_step, alone[0]), flat(alone[1]), flat(alone[2])] == [EVERY_ROW] * 3


def test_another_accumulation_than_the_loaders_is_refused():
    class Module(lightning.LightningModule):
        def training_step(self, batch): ...

        def configure_optimizers(self):
            return torch.optim.SGD([torch.zeros(1)])

    trainer = lightning.Trainer(accumulate_grad_batches=2, max_epochs=1, barebones=True)
    with pytest.raises(ValueError, match="weighs them in steps of 1"):
        trainer.fit(Module(), lockstep.PackedLoader(ROWS, 48, model=None))


def rename_attribute(monkeypatch, kind, name):
    """Have Lightning's own code use another name, as a later release might."""

    def renamed(method):
        names = tuple(f"{n}_renamed" if n == name else n for n in method.__code__.co_names)
        return method.__code__.replace(co_names=names)

    for method in filter(inspect.isfunction, vars(kind).values()):
        monkeypatch.setattr(method, "__code__", renamed(method))


@pytest.mark.parametrize(
    ("kind", "name"),
    [(fetchers._PrefetchDataFetcher, "batches"), (fit_loop._FitLoop, "_data_fetcher")],
)
def test_a_name_that_lightning_has_lost_is_an_error(tmp_path, monkeypatch, kind, name):
    """Otherwise a checkpoint would count the batch that was fetched ahead, and skip it later."""
    rename_attribute(monkeypatch, kind, name)
    stream = datasets.Dataset.from_list(ROWS).to_iterable_dataset(3)
    with pytest.raises(RuntimeError, match=f"has no {name}, which Lockstep depends on"):
        fit(tmp_path, dataset=stream, max_epochs=1)


def test_a_loader_state_that_lightning_keeps_under_another_key_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(fit_loop._FitLoop, "on_save_checkpoint", lambda _: {"loaders": []})
    stream = datasets.Dataset.from_list(ROWS).to_iterable_dataset(3)
    with pytest.raises(RuntimeError, match="checkpoint has no key 'combined_loader'"):
        fit(tmp_path, dataset=stream, max_epochs=1)
