"""PackedTrainer with a loss of the user's own, beside Trainer with the same loss."""

import pytest
import torch
import transformers as hf
from torch.nn.functional import cross_entropy, kl_div

from calls import counting
from forked import fork, join_as_launched
from lockstep import PackedLoader, PackedTrainer
from support import make_model, weights
from test_trainer import make_tokenizer
from test_trainer_inputs import rows_of

ROWS = rows_of(7, 45, 12, 38, 21, 60, 9, 30)
ARGUMENTS = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "num_train_epochs": 3}
ARGUMENTS |= {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}


def by_token(logits, batch):
    return cross_entropy(logits[:, :-1].mT, batch["labels"][:, 1:], reduction="none")


def token_mean(trainer, model, batch, count):
    ranks = trainer.args.world_size if trainer.args.average_tokens_across_devices else 1
    return by_token(model(**batch).logits, batch).sum() / count * ranks


def batch_mean(trainer, model, batch, count):
    return by_token(model(**batch).logits, batch).sum() / (batch["labels"][:, 1:] != -100).sum()


def named(model, batch):
    return model(batch["input_ids"], attention_mask=batch.get("attention_mask")).logits


def names_its_inputs(trainer, model, batch, count):
    return by_token(named(model, batch), batch).sum() / count


def sample_mean(trainer, model, batch, count):
    sums = by_token(model(**batch).logits, batch).sum(1)
    return (sums / (batch["labels"] != -100).sum(1)).mean()


def distils(trainer, model, batch, count, counted=None):
    """The teacher starts as a copy of the student, and is not told where samples begin."""
    with torch.no_grad():
        soft = named(trainer.teacher, batch).log_softmax(-1)
    logits = model(**batch).logits
    distance = kl_div(logits.log_softmax(-1), soft, reduction="none", log_target=True).sum(-1)
    counted = batch["labels"] != -100 if counted is None else counted
    return (by_token(logits, batch).sum() + distance[counted].sum()) / count


def distils_later(trainer, *others):
    return (distils if trainer.state.global_step else token_mean)(trainer, *others)


def reads_padding(trainer, model, batch, count):
    return distils(trainer, model, batch, count, ...)


def caps_columns(trainer, model, batch, count):
    """No sample is this long, but a packed row is."""
    return by_token(model(**batch).logits, batch)[:, :190].sum() / count


def weighs_rare_rows(trainer, model, batch, count):
    is_rare = (batch["input_ids"] == 1).any(1, keepdim=True)
    return (by_token(model(**batch).logits, batch) * (1 + is_rare)).sum() / count


def passes_the_count(trainer, model, batch, count):
    return model(**batch, num_items_in_batch=count).loss


def keeps_a_running_mean(trainer, *others):
    loss = sample_mean(trainer, *others)
    return loss / trainer.mean.lerp_(loss.detach(), 0.5).clone()


def ramps_up_a_term_on_padding(trainer, model, batch, count):
    trainer.ramp, ramp = trainer.ramp + 0.5, trainer.ramp
    logits = model(**batch).logits
    return by_token(logits, batch).sum() / count + ramp * logits.logsumexp(-1).square().mean()


def reads_the_teachers_padding(trainer, model, batch, count):
    with torch.no_grad():
        confidence = trainer.teacher(**batch).logits.softmax(-1).amax(-1).mean()
    return confidence * token_mean(trainer, model, batch, count)


READ_PADDING = reads_padding, ramps_up_a_term_on_padding, reads_the_teachers_padding


def train(directory, loss, packed, accumulation=1, checkpoint=None, arguments=(), **options):
    """Each step has all rows. Return the trainer, and the tokens in the model's last call."""

    class Own(hf.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            self.calls.append(len(self.calls))
            return loss(self, model, inputs, num_items_in_batch)

    class Packed(PackedTrainer, Own):
        pass

    ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    sizes = {"per_device_train_batch_size": len(ROWS) // accumulation // ranks}
    sizes.update(gradient_accumulation_steps=accumulation)
    args = hf.TrainingArguments(directory, **ARGUMENTS | sizes | dict(arguments))
    options.update(train_dataset=ROWS, data_collator=hf.DataCollatorForSeq2Seq(make_tokenizer()))
    model = make_model(initializer_range=0.2)
    trainer = (
        Packed(model, args, max_tokens=256, **options) if packed else Own(model, args, **options)
    )
    trainer.teacher, trainer.calls = make_model(initializer_range=0.2), []
    trainer.mean, trainer.ramp = torch.ones(()), 0.0
    with counting(model) as tokens:
        trainer.train(checkpoint)
    return trainer, tokens[-1]


def assert_same_weights(got, want):
    before = weights(make_model(initializer_range=0.2))
    assert (got - want).norm() < 1e-4 * (want - before).norm()


@pytest.mark.parametrize(
    ("loss", "accumulation", "gets_packed_batches"),
    [
        (token_mean, 1, True),
        (token_mean, 2, True),
        (batch_mean, 1, True),
        (batch_mean, 2, False),
        (names_its_inputs, 1, False),
        (sample_mean, 1, False),
        (distils, 1, False),
        (distils_later, 1, False),
        (caps_columns, 1, False),
        (weighs_rare_rows, 1, False),
        (passes_the_count, 2, True),
        (keeps_a_running_mean, 1, False),
        *((loss, 1, False) for loss in READ_PADDING),
    ],
)
def test_the_update_is_trainers(tmp_path, caplog, loss, accumulation, gets_packed_batches):
    (plain, padded), (ours, tokens) = (train(tmp_path, loss, p, accumulation) for p in (0, 1))
    assert_same_weights(weights(ours.model), weights(plain.model))
    assert ours.calls == plain.calls
    assert ("Trainer's own micro-batches" in caplog.text) != gets_packed_batches
    assert (tokens < padded) != (loss in READ_PADDING) or gets_packed_batches


def on_a_rank(rank, directory):
    join_as_launched(rank, 2)
    losses = token_mean, batch_mean, names_its_inputs
    results = []
    for loss in losses:
        ours, plain = (train(directory, loss, packed)[0] for packed in (True, False))
        is_packed = isinstance(ours.get_train_dataloader(), PackedLoader)
        results.append((is_packed, weights(ours.model).tolist(), weights(plain.model).tolist()))
    return results


def test_two_ranks(tmp_path):
    for results in fork(2, on_a_rank, tmp_path):
        assert [packed for packed, *_ in results] == [True, False, False]
        for _, got, want in results:
            assert_same_weights(torch.tensor(got), torch.tensor(want))


def test_a_loss_that_was_written_for_packed_batches_gets_them(tmp_path, caplog):
    def by_seq_idx(trainer, model, batch, count):
        return token_mean(trainer, model, batch, count) + 0 * batch["seq_idx"].sum()

    ours, plain = train(tmp_path, by_seq_idx, True)[0], train(tmp_path, token_mean, False)[0]
    assert_same_weights(weights(ours.model), weights(plain.model))


def test_a_name_that_is_lost_during_the_check_is_an_error(tmp_path, monkeypatch):
    """Any other failure in the check only makes the trainer use Trainer's own micro-batches."""
    monkeypatch.setattr(hf.Trainer, "_prepare_inputs", lambda self, inputs: inputs)
    monkeypatch.delattr(hf.Trainer, "_prepare_input")
    with pytest.raises(RuntimeError, match="has no _prepare_input, which Lockstep depends on"):
        train(tmp_path, token_mean, True)


def test_a_checkpoint_goes_on_with_the_batches_that_it_had(tmp_path):
    saves = {"arguments": {"save_strategy": "epoch"}}
    whole = train(tmp_path / "own", sample_mean, True, **saves)[0]
    resumed = train(tmp_path, sample_mean, True, checkpoint=tmp_path / "own/checkpoint-1")[0]
    assert_same_weights(weights(resumed.model), weights(whole.model))

    whole = train(tmp_path / "packed", sample_mean, True, check_isolation=False, **saves)[0]
    packed = {"checkpoint": tmp_path / "packed/checkpoint-1"}
    with pytest.raises(ValueError, match=r"trained on packed batches.*\nhint: .*check_isolation"):
        train(tmp_path, sample_mean, True, **packed)
    resumed = train(tmp_path, sample_mean, True, check_isolation=False, **packed)[0]
    assert torch.equal(weights(resumed.model), weights(whole.model))


def test_a_sampler_of_the_users_own_is_heeded(tmp_path):
    class FirstRows(hf.Trainer):
        def _get_train_sampler(self, *_):
            return range(3)

    class Packed(PackedTrainer, FirstRows):
        pass

    args, found = hf.TrainingArguments(tmp_path, **ARGUMENTS), []
    options = {"train_dataset": ROWS, "data_collator": hf.DataCollatorForSeq2Seq(make_tokenizer())}
    for kind, more in (Packed, {"max_tokens": 256}), (FirstRows, {}):
        (trainer := kind(make_model(initializer_range=0.2), args, **options, **more)).train()
        found.append(weights(trainer.model))
    assert_same_weights(*found)
