"""What PackedTrainer makes of collators, losses, noise and TRL's preparation, on one rank."""

import pytest
import torch
import transformers as hf
from datasets import Dataset

import kinds
from support import backward_unpacked, make_model, weights
from test_trainer import make_tokenizer, make_trainer

ONE_STEP = {"optim": "sgd", "learning_rate": 0.5, "max_grad_norm": 0, "max_steps": 1}
ONE_STEP.update(gradient_accumulation_steps=5, save_strategy="no")


def rows_of(*lengths):
    tokens = [[3 + (7 * i + n) % 90 for i in range(n)] for n in lengths or kinds.LENGTHS]
    return [{"input_ids": ids, "labels": [-100] * 3 + ids[3:]} for ids in tokens]


def step(directory, rows, kind="trainer", arguments=None, max_tokens=100, **options):
    arguments = ONE_STEP | (arguments or {})
    trainer = make_trainer(
        kind, directory, rows, max_tokens=max_tokens, arguments=arguments, **options
    )
    trainer.train()
    return weights(trainer.model)


def assert_step(trained, rows, backward=backward_unpacked, model=None):
    model = model or make_model()
    backward(model, [{"labels": row["input_ids"], **row} for row in rows])
    torch.optim.SGD(model.parameters(), 0.5).step()
    torch.testing.assert_close(trained, weights(model), rtol=0, atol=2e-6)


def test_padding_that_only_the_collator_knows_of_is_neither_trained_on_nor_run(tmp_path):
    rows = [{"input_ids": row["input_ids"]} for row in rows_of()]
    padded = [{"input_ids": (row["input_ids"] + [0] * 200)[:200]} for row in rows]
    collator = hf.DataCollatorForLanguageModeling(make_tokenizer(), mlm=False)
    assert_step(step(tmp_path, padded, data_collator=collator), rows)


def test_a_collator_that_masks_is_heeded_with_the_rows_own_mask(tmp_path):
    def masks_odd_tokens(rows):
        tokens = torch.tensor([row["input_ids"] for row in rows])
        return {"input_ids": tokens, "labels": tokens.masked_fill(tokens % 2 == 1, -100)}

    rows = [{**row, "source": "web"} for row in rows_of()]
    trained = step(tmp_path, rows, data_collator=masks_odd_tokens)
    assert_step(
        trained, [{**r, "labels": [-100 if x % 2 else x for x in r["labels"]]} for r in rows]
    )


def test_a_masked_language_model_learns_from_its_collator(tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.mask_token = "1"
    model = kinds.tiny("bert", hf.AutoModelForMaskedLM, vocab_size=97)
    rows = [{"input_ids": [5, 6, 7, 8] * n} for n in range(2, 22)]
    options = {"learning_rate": 0.01, "max_steps": 40, "logging_steps": 10, "save_strategy": "no"}
    collator = hf.DataCollatorForLanguageModeling(tokenizer)
    trainer = make_trainer("trainer", tmp_path, rows, model, 200, options, data_collator=collator)
    trainer.train()
    first, *_, last = (entry["loss"] for entry in trainer.state.log_history if "loss" in entry)
    assert 0 < last < first - 0.5


def test_label_smoothing(tmp_path):
    def smoothed(model, rows):
        logits = [model(torch.tensor([row["input_ids"]])).logits[0, :-1] for row in rows]
        labels = torch.tensor([label for row in rows for label in row["labels"][1:]])
        torch.nn.functional.cross_entropy(torch.cat(logits), labels, label_smoothing=0.2).backward()

    rows = rows_of(7, 40, 12)  # and so two batches of filler
    assert_step(step(tmp_path, rows, arguments={"label_smoothing_factor": 0.2}), rows, smoothed)


@pytest.mark.parametrize("divides", [False, True])
def test_a_loss_function_gives_the_steps_mean(tmp_path, divides):
    def loss(outputs, labels, num_items_in_batch):
        inputs = outputs.logits[:, :-1].mT, labels[:, 1:]
        if divides:
            return torch.nn.functional.cross_entropy(*inputs, reduction="sum") / num_items_in_batch
        return torch.nn.functional.cross_entropy(*inputs)

    rows = rows_of(7, 40, 12)
    assert_step(step(tmp_path, rows, compute_loss_func=loss), rows)


@pytest.mark.parametrize("layout", ["packed", "padded"])
def test_neftune_gives_each_sample_the_noise_of_its_own_length(tmp_path, layout):
    model, seen = make_model(), []
    clean = model.get_input_embeddings().weight.detach().clone()
    rows = [{"input_ids": [5] * 16}, {"input_ids": [6] * 100}]

    def record(layer, args):
        seen[:] = args[0].detach().flatten(0, 1)  # The last call is the step's, not the check's.

    model.model.layers[0].input_layernorm.register_forward_pre_hook(record)
    arguments = {"neftune_noise_alpha": 0.2, "gradient_accumulation_steps": 1}
    options = {"model": model, "max_tokens": 200, "packing_kwargs": {"layout": layout}}
    step(tmp_path, rows, arguments=arguments, **options)
    for token, length in (5, 16), (6, 100):
        noise = (torch.stack(seen) - clean[token]).abs().amax(1).sort().values[:length]
        assert noise.max() == pytest.approx(0.2 / (length * 32) ** 0.5, rel=0.02)


def test_evaluation_needs_no_collator_and_heeds_the_masks(tmp_path):
    rows = rows_of()
    masked = [
        {"input_ids": r["input_ids"], "loss_mask": [x > 0 for x in r["labels"]]} for r in rows
    ]
    options = {
        "eval_dataset": Dataset.from_list(masked),
        "arguments": {"per_device_eval_batch_size": 9},
    }
    logits = [make_model()(torch.tensor([row["input_ids"]])).logits[0, 2:-1] for row in rows]
    labels = torch.tensor([label for row in rows for label in row["labels"][3:]])
    want = torch.nn.functional.cross_entropy(torch.cat(logits), labels).item()
    assert make_trainer("trainer", tmp_path, **options).evaluate()["eval_loss"] == pytest.approx(
        want
    )


def test_trls_default_length_cuts_nothing_and_the_log_says_so(tmp_path, caplog):
    rows = rows_of(1500, 9)
    assert_step(step(tmp_path, rows, "sft", max_tokens=2000), rows)
    assert "not cut at 1,024 tokens" in caplog.text


@pytest.mark.parametrize(
    ("limit", "options"),
    [(20, {"arguments": {"max_length": 20}}), (1024, {"packing_kwargs": {"max_length": 1024}})],
)
def test_a_length_that_was_chosen_cuts(tmp_path, limit, options):
    rows = rows_of(1500, 9)
    stored = [{**row, "attention_mask": [1] * len(row["labels"])} for row in rows]
    cut = [{name: values[:limit] for name, values in row.items()} for row in rows]
    assert_step(step(tmp_path, stored, "sft", max_tokens=2000, **options), cut)


def test_trls_own_packing_is_taken_apart_again(tmp_path):
    rows = [{"input_ids": row["input_ids"]} for row in rows_of()]
    assert_step(step(tmp_path, rows, "sft", {"packing": True, "max_length": 90}), rows)


def test_trl_may_train_on_prompts_too(tmp_path):
    rows = [{"input_ids": row["input_ids"]} for row in rows_of()]
    stored = [
        {**row, "completion_mask": [0] * (len(row["input_ids"]) - 2) + [1, 1]} for row in rows
    ]
    assert_step(step(tmp_path, stored, "sft", {"completion_only_loss": False}), rows)


@pytest.mark.parametrize("packing", [{"packing": True, "max_length": 90}, {"padding_free": True}])
def test_trls_own_packed_batches_are_evaluated_as_trl_would(tmp_path, packing):
    rows = Dataset.from_list([{"input_ids": row["input_ids"]} for row in rows_of()])
    arguments = {"max_length": None} | packing | ONE_STEP | {"learning_rate": 0.0}
    trainer = make_trainer("sft", tmp_path, rows, None, 100, arguments, eval_dataset=rows)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] == before


def test_evaluation_pads_on_the_tokenizers_side(tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.padding_side = "left"
    trainer = make_trainer("trainer", tmp_path, processing_class=tokenizer)
    (batch,) = trainer.get_eval_dataloader([{"input_ids": [5, 6]}, {"input_ids": [7, 8, 9]}])
    assert batch["input_ids"].tolist() == [[0, 5, 6], [7, 8, 9]]
    assert batch["attention_mask"].tolist() == [[0, 1, 1], [1, 1, 1]]
    assert batch["labels"].tolist() == [[-100, -100, 6], [-100, 8, 9]]


@pytest.mark.parametrize(
    "options", [{}, {"align": 8}, {"layout": "padded"}, {"share_prefixes": True}]
)
def test_logged_tokens_are_those_of_the_samples(tmp_path, options):
    """The end-of-text token is the pad token, and the step has filler."""
    rows = [{"input_ids": [5, 6, 7, *row["input_ids"], 0]} for row in rows_of(7, 40, 12, 9)]
    arguments = ONE_STEP | {"include_num_input_tokens_seen": "non_padding", "logging_steps": 1}
    packing = options | {"group_size": 2} if "share_prefixes" in options else options
    trainer = make_trainer("sft", tmp_path, rows, None, 100, arguments, packing_kwargs=packing)
    trainer.train()
    logged = trainer.state.log_history[0]
    assert logged["num_tokens"] == logged["num_input_tokens_seen"] == 68 + 4 * 4
