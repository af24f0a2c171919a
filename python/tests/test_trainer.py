"""PackedTrainer, alone and mixed into TRL's SFTTrainer, on two real ranks and resumed on one."""

import multiprocessing
import shutil
import subprocess
import sys

import pytest
import torch
from datasets import Dataset
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast, Trainer, TrainerCallback, TrainingArguments
from trl import SFTConfig, SFTTrainer

from lockstep import PackedTrainer
from support import (
    RELEASED,
    ROOT,
    VOCABULARY,
    backward_unpacked,
    make_model,
    make_rows,
    rows_in,
    weights,
)

ROWS = make_rows(72)
KINDS = ["trainer", "sft"]
RATE = 0.5


class PackedSFTTrainer(PackedTrainer, SFTTrainer):
    pass


def make_tokenizer():
    words = models.WordLevel({str(n): n for n in range(VOCABULARY)}, unk_token="0")
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), eos_token="0", pad_token="0")


def make_trainer(kind, directory, rows=ROWS, model=None, max_tokens=48, arguments=None, **options):
    arguments = {
        "output_dir": str(directory),
        "use_cpu": True,
        "bf16": False,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 2,
        "save_steps": 1,
        "disable_tqdm": True,
        "report_to": [],
        **(arguments or {}),
    }
    dataset = Dataset.from_list(rows) if isinstance(rows, list) else rows
    options.update(max_tokens=max_tokens, train_dataset=dataset)
    if kind == "trainer":
        return PackedTrainer(model or make_model(), TrainingArguments(**arguments), **options)
    config = SFTConfig(**arguments)
    return PackedSFTTrainer(
        model or make_model(), config, processing_class=make_tokenizer(), **options
    )


def train(trainer, checkpoint=None):
    """Return the rows that this rank trained on in each step, and the final weights."""
    steps, training_step = {}, trainer.training_step

    def record(model, inputs, *args):
        step = steps.setdefault(trainer.state.global_step, [])
        step += rows_in(inputs) if (inputs["labels"] != -100).any() else []
        return training_step(model, inputs, *args)

    trainer.training_step = record
    trainer.train(checkpoint and str(checkpoint))
    return {"steps": steps, "weights": weights(trainer.model), "state": trainer.state}


def with_dropout():
    return make_model(attention_dropout=0.2)


def scenarios(directory):
    # Older releases of Trainer load a rank's optimizer to "cpu:0", which torch does not know.
    torch.serialization.register_package(
        0, lambda _: None, lambda s, to: s if "cpu" in to else None
    )
    results = {"directory": directory}
    plain_sgd = {"optim": "sgd", "learning_rate": RATE, "max_grad_norm": 0, "max_steps": 1}
    # accelerate refuses real tensor parallelism on a CPU. To the loss, two replicas are the same.
    peers = make_trainer("trainer", directory / "step", arguments=plain_sgd)
    peers.get_tp_size = lambda: 2
    results["peers"] = train(peers)
    local_mean = plain_sgd | {"average_tokens_across_devices": False}
    results["local mean"] = train(make_trainer("trainer", directory / "step", arguments=local_mean))
    for kind in KINDS:
        for name, rows in {"step": ROWS, "filler": ROWS[:3]}.items():
            trainer = make_trainer(kind, directory / "step", rows, arguments=plain_sgd)
            results[kind, name] = train(trainer)
        whole = results[kind, "whole"] = train(
            make_trainer(kind, directory / kind, model=with_dropout())
        )
        torch.distributed.barrier()
        epoch = len(whole["steps"]) // 2
        for name, step in {"first": 2, "between": epoch, "second": epoch + 2}.items():
            trainer = make_trainer(kind, directory / "resumed", model=with_dropout())
            results[kind, name] = train(trainer, directory / kind / f"checkpoint-{step}")
    return results


@pytest.mark.parametrize("kind", KINDS)
def test_a_stream_goes_on_into_the_next_epoch_and_resumes(kind, tmp_path):
    def run(directory, checkpoint=None, max_tokens=48):
        stream = Dataset.from_list(ROWS).to_iterable_dataset(3).shuffle(0, buffer_size=20)
        options = {"arguments": {"max_steps": 14}, "packing_kwargs": {"window": 3}}
        trainer = make_trainer(kind, directory, stream, with_dropout(), max_tokens, **options)
        return train(trainer, checkpoint)

    def first_epoch(steps):
        return sorted([row for step in steps for row in step][: len(ROWS)])

    whole = run(tmp_path)
    steps = list(whole["steps"].values())
    assert len(steps) == 14
    assert first_epoch(steps) == list(range(len(ROWS)))
    last = next(n for n in range(14) if sum(map(len, steps[:n])) == len(ROWS))
    for step in 4, last:
        resumed = run(tmp_path / "again", tmp_path / f"checkpoint-{step}")
        assert torch.equal(resumed["weights"], whole["weights"])
    other = run(tmp_path / "other", tmp_path / "checkpoint-4", 100)
    assert first_epoch([*steps[:4], *other["steps"].values()]) == list(range(len(ROWS)))


@pytest.fixture(scope="module")
def results(on_ranks):
    return on_ranks(2, scenarios)


def merged(results, key):
    """Return the rows of each step, over both ranks."""
    first, second = (r[key]["steps"] for r in results)
    return [first[step] + second[step] for step in first]


def assert_epochs(steps, count):
    """Assert that the steps make up whole epochs, each with every row once."""
    rows = [row for step in steps for row in step]
    epochs = [rows[start : start + len(ROWS)] for start in range(0, len(rows), len(ROWS))]
    assert [sorted(epoch) for epoch in epochs] == [list(range(len(ROWS)))] * count
    assert len(set(map(tuple, epochs))) == count


def assert_unpacked_step(trained, rows):
    model = make_model()
    backward_unpacked(model, [ROWS[row] for row in rows])
    torch.optim.SGD(model.parameters(), RATE).step()
    torch.testing.assert_close(trained, weights(model), rtol=0, atol=1e-6)


@pytest.mark.parametrize("kind", KINDS)
class TestOnTwoRanks:
    def test_each_sample_is_seen_once_an_epoch(self, results, kind):
        assert_epochs(merged(results, (kind, "whole")), 2)

    @pytest.mark.parametrize("name", ["step", "filler"])
    def test_a_step_equals_the_unpacked_one(self, results, kind, name):
        (rows,) = merged(results, (kind, name))
        assert name == "step" or sorted(rows) == [0, 1, 2]
        for r in results:
            assert_unpacked_step(r[kind, name]["weights"], rows)

    @pytest.mark.parametrize("name", ["first", "between", "second"])
    def test_a_resume_gives_bit_identical_weights(self, results, kind, name):
        for r in results:
            resumed, whole = r[kind, name], r[kind, "whole"]
            assert 0 < len(resumed["steps"]) < len(whole["steps"])
            assert resumed["steps"].items() < whole["steps"].items()
            assert torch.equal(resumed["weights"], whole["weights"])

    @pytest.mark.parametrize("max_tokens", [24, 200])
    def test_one_rank_takes_over_and_is_resumed_in_turn(self, results, kind, max_tokens, tmp_path):
        before = merged(results, (kind, "whole"))[:2]
        checkpoint = results[0]["directory"] / kind / "checkpoint-2"
        alone = train(make_trainer(kind, tmp_path, max_tokens=max_tokens), checkpoint)
        assert_epochs(before + list(alone["steps"].values()), 2)
        assert (alone["state"].epoch, alone["state"].global_step) == (2, alone["state"].max_steps)

        trainer = make_trainer(kind, tmp_path / "again", max_tokens=70)
        again = train(trainer, tmp_path / "checkpoint-3")
        assert_epochs([*before, alone["steps"][2], *again["steps"].values()], 2)


def test_tensor_parallel_peers_train_on_the_same_batches(results):
    first, second = (r["peers"] for r in results)
    assert first["steps"] == second["steps"]
    assert_unpacked_step(first["weights"], first["steps"][0])


def test_max_steps_is_reached_when_epochs_have_become_shorter(results, tmp_path):
    trainer = make_trainer("trainer", tmp_path, max_tokens=300, arguments={"max_steps": 9})
    resumed = train(trainer, results[0]["directory"] / "trainer" / "checkpoint-2")
    assert list(resumed["steps"]) == list(range(2, 9))


def test_a_checkpoint_in_the_middle_of_a_step_does_not_count_that_step(tmp_path):
    class SaveBeforeTheUpdate(TrainerCallback):  # as enable_jit_checkpoint does on a signal
        def on_pre_optimizer_step(self, args, state, control, **kwargs):
            if state.global_step == 3:
                trainer._save_checkpoint(trainer.model, trial=None)

    arguments = {"save_strategy": "no", "num_train_epochs": 1, "dataloader_num_workers": 2}
    trainer = make_trainer("trainer", tmp_path, arguments=arguments)
    trainer.add_callback(SaveBeforeTheUpdate())
    before = set(multiprocessing.active_children())
    whole = train(trainer)
    assert set(multiprocessing.active_children()) <= before
    resumed = make_trainer("trainer", tmp_path, arguments=arguments)
    resumed.train(resume_from_checkpoint=True)
    assert torch.equal(weights(resumed.model), whole["weights"])


def test_a_checkpoint_without_the_loaders_state_is_refused_unless_told(tmp_path):
    train(make_trainer("trainer", tmp_path, arguments={"max_steps": 1}))
    (tmp_path / "checkpoint-1" / "lockstep_state.pt").unlink()
    with pytest.raises(FileNotFoundError, match="set ignore_data_skip=True"):
        make_trainer("trainer", tmp_path).train(resume_from_checkpoint=True)
    told = make_trainer("trainer", tmp_path, arguments={"ignore_data_skip": True, "max_steps": 2})
    assert told.train(resume_from_checkpoint=True).global_step == 2


def test_a_step_without_labels_leaves_the_weights_finite(tmp_path):
    rows = [{"input_ids": [1, 2, 3], "labels": [-100] * 3}] * 300
    rows.append({"input_ids": [1, 2, 3], "labels": [1, 2, 3]})
    arguments = {"logging_nan_inf_filter": False, "logging_steps": 1}
    trainer = make_trainer("trainer", tmp_path, rows, arguments=arguments)
    trainer.train()
    assert 0 in [entry.get("loss") for entry in trainer.state.log_history]
    assert weights(trainer.model).isfinite().all()


def test_the_first_releases_checkpoint_is_resumed(tmp_path):
    train(make_trainer("trainer", tmp_path, arguments={"max_steps": 3}))
    shutil.copy(RELEASED / "lockstep_state.pt", tmp_path / "checkpoint-3")
    before = [71, 39, 10, 18, 1, 51, 44, 60, 31, 48, 41, 32, 21, 14, 8, 19, 23, 46, 34]
    resumed = train(make_trainer("trainer", tmp_path), tmp_path / "checkpoint-3")
    assert_epochs([before, *resumed["steps"].values()], 2)


def test_a_finished_run_is_not_trained_further(tmp_path):
    whole = train(make_trainer("trainer", tmp_path, max_tokens=300))
    last = tmp_path / f"checkpoint-{len(whole['steps'])}"
    assert train(make_trainer("trainer", tmp_path, max_tokens=300), last)["steps"] == {}


def test_ranks_weigh_labels_alike_whatever_trainer_is_told(results):
    (rows,) = merged(results, "local mean")
    assert_unpacked_step(results[0]["local mean"]["weights"], rows)


def test_a_batch_size_that_is_to_be_found_is_refused(tmp_path):
    with pytest.raises(ValueError, match="cannot shrink a packed batch"):
        make_trainer("trainer", tmp_path, arguments={"auto_find_batch_size": True})


@pytest.mark.parametrize(
    "method", ["set_initial_training_values", "get_batch_samples", "save_model"]
)
def test_an_override_that_is_not_called_is_an_error(tmp_path, monkeypatch, method):
    monkeypatch.delattr(PackedTrainer, method)
    with pytest.raises(RuntimeError, match=f"did not call PackedTrainer's {method}"):
        make_trainer("trainer", tmp_path).train()


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (SFTTrainer, "_prepare_dataset"),
        (Trainer, "_get_train_sampler"),
        (Trainer, "_prepare_inputs"),
    ],
)
def test_a_method_that_a_library_has_lost_is_an_error(tmp_path, monkeypatch, owner, name):
    monkeypatch.delattr(owner, name)
    with pytest.raises(RuntimeError, match=f"has no {name}, which Lockstep depends on"):
        make_trainer("sft", tmp_path)


@pytest.mark.parametrize(
    "name", ["completion_only_loss", "_total_train_tokens", "neftune_noise_alpha"]
)
def test_an_attribute_that_a_library_has_lost_is_an_error(tmp_path, name):
    trainer = make_trainer("sft", tmp_path)
    delattr(trainer, name)
    with pytest.raises(RuntimeError, match=f"has no {name}, which Lockstep depends on"):
        trainer.train()


def test_the_trainer_needs_nothing_of_trl(tmp_path):
    program = """
import sys
sys.modules["trl"] = None
import lockstep, support, transformers
args = transformers.TrainingArguments(sys.argv[1], use_cpu=True, max_steps=1, report_to=[])
rows = support.make_rows(8)
lockstep.PackedTrainer(support.make_model(), args, train_dataset=rows, max_tokens=48).train()
assert not [name for name in sys.modules if name.startswith("lockstep.") and ".trl" in name]
"""
    subprocess.run([sys.executable, "-c", program, tmp_path], cwd=ROOT / "python/tests", check=True)


def test_a_hint_says_where_the_loaders_options_go(tmp_path):
    trainer = make_trainer("trainer", tmp_path, max_tokens=8)
    with pytest.raises(
        ValueError, match=r"\nhint: .*PackedTrainer takes too_long in packing_kwargs"
    ):
        trainer.train()


def test_speed_counts_packed_samples_and_not_the_batch_size(tmp_path):
    arguments = {"max_steps": 2, "per_device_train_batch_size": 1000, "save_strategy": "no"}
    trainer = make_trainer("trainer", tmp_path, arguments=arguments)
    metrics, steps = trainer.train().metrics, len(trainer.get_train_dataloader()) // 2
    per_step = metrics["train_samples_per_second"] / metrics["train_steps_per_second"]
    assert per_step == pytest.approx(len(ROWS) / steps, abs=0.6)
