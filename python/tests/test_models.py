"""The loader with a model: the right layout and gradient, and no other trace."""

import copy
import io
import logging
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tokenizers
import torch
import transformers as hf
from torch import nn

import kinds
import support
from kinds import BUDGET, assert_same_gradient, gradient, texts, tiny
from lockstep import PackedCollator, PackedLoader, check_isolation, pack_step


def one_step(model, rows, **options):
    """Return batches that hold all the rows as a single step."""
    (step,) = PackedLoader(
        rows, BUDGET, model=model, gradient_accumulation_steps=5, **options
    ).steps()
    return step


def trained(model, batches):
    for batch in batches:
        model(**batch).loss.backward()
    return gradient(model)


@pytest.mark.parametrize("kind", kinds.KINDS)
def test_a_step_has_the_gradient_of_each_sample_alone(kind, caplog):
    case, want = kinds.make(kind), kinds.expected(kind)
    step = one_step(case.model, case.rows)
    layout = "packed" if "cu_seq_lens_q" in step[0] else "padded"
    assert layout == case.layout
    (line,) = [record.getMessage() for record in caplog.records if record.name == "lockstep"]
    assert line.startswith(f"lockstep: batches are {layout}, since ")
    assert "\n" not in line
    assert max(batch["input_ids"].numel() for batch in step) <= BUDGET
    assert_same_gradient(trained(case.model, step), want)

    assert_same_gradient(trained(case.model, pack_step(case.rows, BUDGET, model=case.model)), want)
    kinds.backward_alone(case)
    assert_same_gradient(gradient(case.model), want)


@pytest.mark.filterwarnings("ignore:.*filler")
@pytest.mark.parametrize("kind", ["router loss", "drops the count", "reward model", "tagger"])
def test_filler_adds_nothing_and_says_what_it_is(kind):
    case = kinds.make(kind)
    case.rows = case.rows[:2]
    kinds.backward_alone(case)
    want, step = gradient(case.model), one_step(case.model, case.rows)
    assert sum(batch["is_filler"] for batch in step) == 3
    assert [int(batch["num_samples_in_step"]) for batch in step] == [2] * 5
    assert sum(batch["loss_share"] for batch in step) == pytest.approx(1)
    assert [case.model(**b).loss.item() for b in step if b["is_filler"]] == [0, 0, 0]
    assert_same_gradient(trained(case.model, step), want)


def test_the_model_is_required_and_none_gives_plain_batches():
    for make in PackedLoader, pack_step:
        with pytest.raises(TypeError, match="hint: pass model=model, or model=None"):
            make(texts(), BUDGET)
    (batch,) = PackedLoader([[1, 2, 3]], BUDGET, model=None)
    assert batch.keys() == PackedCollator()([[1, 2, 3]]).keys() | {"num_items_in_batch"}


def test_labels_that_the_loop_changes_are_counted_anew():
    case = kinds.make("llama")
    step = one_step(case.model, case.rows)
    for row in case.rows:
        row["labels"] = [label if label % 2 else -100 for label in row["labels"]]
    for batch in step:
        batch["labels"][batch["labels"] % 2 == 0] = -100
    for batch in step:
        batch["num_items_in_batch"] = sum((b["labels"] != -100).sum() for b in step)
    kinds.backward_alone(case)
    want = gradient(case.model)
    assert_same_gradient(trained(case.model, step), want)


def test_a_masked_language_model_trains_on_its_collators_labels():
    def mask(rows):
        batch = PackedCollator(layout="padded")(rows)
        chosen = (torch.rand(batch["input_ids"].shape) < 0.3) & batch["attention_mask"].bool()
        tokens = batch["input_ids"]
        return batch | {
            "input_ids": tokens.masked_fill(chosen, 1),
            "labels": tokens.where(chosen, -100),
        }

    model = tiny("bert", hf.AutoModelForMaskedLM, **kinds.NO_DROPOUT)
    step = one_step(model, [row["input_ids"] for row in texts()], collate_fn=mask)
    rows = [
        {name: batch[name][i][attended.bool()].tolist() for name in ("input_ids", "labels")}
        for batch in step
        for i, attended in enumerate(batch["attention_mask"])
    ]
    kinds.backward_alone(kinds.Case(model, "", [r for r in rows if max(r["labels"]) > 0], "token"))
    want = gradient(model)
    assert_same_gradient(trained(model, step), want)


class Recurrent(nn.Module):
    """A model of the user's own, which takes only what it names and returns a bare loss."""

    def __init__(self):
        super().__init__()
        self.tokens, self.rnn, self.head = nn.Embedding(200, 8), nn.GRU(8, 8), nn.Linear(8, 200)

    def forward(self, input_ids, labels=None):
        logits = self.head(self.rnn(self.tokens(input_ids.T))[0]).transpose(0, 1)
        return nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:]), logits


def test_a_model_of_the_users_own():
    model, rows = Recurrent(), texts()
    counts = [len(row["labels"]) - 3 for row in rows]
    for row, count in zip(rows, counts, strict=True):
        loss, _ = model(**{name: torch.tensor([value]) for name, value in row.items()})
        (loss * count / sum(counts)).backward()
    want = gradient(model)
    for batch in one_step(model, [{**row, "reward": 1.0} for row in rows], columns=["reward"]):
        del batch["reward"]
        model(**batch)[0].backward()
    assert_same_gradient(gradient(model), want)


def test_a_loss_that_is_no_mean_is_refused():
    model = Recurrent()
    model.register_forward_hook(lambda _, args, output: (output[0] * len(output[1]), output[1]))
    with pytest.raises(RuntimeError, match=r"does not return the batch's summed loss.*\nhint"):
        one_step(model, texts())


def long_rope():
    rope = {"short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
    if kinds.VERSION_4:
        settings = {"rope_scaling": rope | {"type": "longrope"}}
    else:
        rope.update(rope_type="longrope", rope_theta=1e4, original_max_position_embeddings=50)
        settings = {"rope_parameters": rope}
    return tiny("phi3", original_max_position_embeddings=50, **settings)


def test_long_rope_is_refused_only_where_it_would_be_wrong():
    case = kinds.Case(long_rope(), "")
    with pytest.raises(RuntimeError, match=r"by the longest sample.*\nhint: .*max_length=50"):
        one_step(case.model, case.rows)
    assert PackedLoader(texts([50, 9, 20]), BUDGET, model=case.model).layout == "packed"
    loader = PackedLoader(
        case.rows, BUDGET, model=case.model, max_samples=1, gradient_accumulation_steps=9
    )
    kinds.backward_alone(case)
    want = gradient(case.model)
    assert_same_gradient(trained(case.model, loader), want)


def test_a_step_is_checked_again_only_when_it_is_the_longest_yet_and_then_falls_back():
    model, calls = long_rope(), []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    pack_step(texts([40, 9, 20]), BUDGET, model=model)
    assert calls
    case = kinds.Case(model, "", texts([60, 9]))
    kinds.backward_alone(case)
    want = gradient(model)
    assert_same_gradient(trained(model, pack_step(case.rows, BUDGET, model=model)), want)
    assert len(pack_step(texts([62, 9]), BUDGET, model=model)) == 2
    calls.clear()
    assert len(pack_step(texts([30, 9, 40]), BUDGET, model=model)) == 1
    assert len(pack_step(texts([61, 9, 40]), BUDGET, model=model)) == 3
    for options in {"fallback": False}, {"group_size": 2}:
        with pytest.raises(RuntimeError, match="by the longest sample"):
            pack_step(case.rows, BUDGET, model=model, **options)
    assert not calls


def test_a_step_of_long_samples_does_not_vouch_for_short_ones():
    model = long_rope()
    pack_step(texts([60, 55]), BUDGET, model=model)
    assert len(pack_step(texts([60, 9]), BUDGET, model=model)) == 2


@pytest.mark.filterwarnings("ignore:in a window of")
def test_a_stream_falls_back_when_it_outgrows_its_check(caplog):
    from datasets import Dataset

    model, rows = long_rope(), texts([9, 20, 31] * 30 + [60, 9, 12] * 3)
    stream, labels = Dataset.from_list(rows).to_iterable_dataset(), 0
    for batch in PackedLoader(stream, BUDGET, model=model, window=2, shuffle=False):
        (model(**batch).loss * batch["num_items_in_batch"]).backward()
        labels += batch["num_items_in_batch"]
    got = gradient(model) / labels
    kinds.backward_alone(kinds.Case(model, "", rows))
    assert_same_gradient(got, gradient(model))
    assert ["packed" in line for line in caplog.messages] == [True, False]


@pytest.mark.parametrize("shares", [False, True])
def test_a_batch_that_was_made_and_scored_under_inference_mode_can_be_trained_on(shares):
    case = kinds.make("sliding window")
    for row in case.rows:
        row["input_ids"][:3] = 5, 6, 7
    kinds.backward_alone(case)
    want, options = (
        gradient(case.model),
        {"group_size": 3, "share_prefixes": True} if shares else {},
    )
    with torch.inference_mode():
        steps = one_step(case.model, case.rows, **options)
        steps = steps, pack_step(case.rows, BUDGET, model=case.model, **options)
        for batch in steps[0] + steps[1]:
            case.model(**batch)
    for step in steps:
        assert_same_gradient(trained(case.model, step), want)


def test_threads_disturb_no_other_call():
    case = kinds.make("llama")
    batches = [*one_step(case.model, case.rows)[:2], {"input_ids": torch.randint(3, 150, (2, 9))}]
    batches[-1]["labels"] = batches[-1]["input_ids"]

    def work(batch, want):
        for _ in range(30):
            assert case.model(**batch).loss == want

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, batches, [case.model(**batch).loss for batch in batches]))


class SharesGradients(torch.autograd.Function):
    forward = staticmethod(lambda _, states: states.clone())
    backward = staticmethod(lambda _, gradient: gradient + gradient.roll(-1, 1))


@pytest.mark.parametrize("fault", ["training mode", "backward pass"])
def test_a_fault_that_only_training_shows_is_found(fault):
    def spoil(module, args, output):
        if len(output) > 1 or output.shape[1] < 30:
            return None
        if fault == "backward pass":
            return SharesGradients.apply(output)
        return output + module.training * output.roll(1, 1)

    model = tiny("llama").eval()
    model.model.norm.register_forward_hook(spoil)
    assert PackedLoader(texts([9, 12, 25, 20]), BUDGET, model=model).layout == "padded"
    assert not model.training


def test_an_attention_that_ignores_the_boundaries_gives_way_to_locksteps(monkeypatch):
    def causal(layer, query, key, value, mask, **options):
        return hf.AttentionInterface()["sdpa"](layer, query, key, value, None, **options)

    monkeypatch.setitem(hf.AttentionInterface._global_mapping, "causal", causal)
    monkeypatch.setitem(hf.AttentionMaskInterface._global_mapping, "causal", lambda **_: None)
    case = kinds.make("llama")
    case.model.config._attn_implementation = "causal"
    step = one_step(case.model, case.rows, layout="packed")
    assert_same_gradient(trained(case.model, step), kinds.expected("llama"))


def test_a_layout_can_be_asked_for_but_not_forced():
    assert PackedLoader(texts(), BUDGET, model=tiny("llama"), layout="padded").layout == "padded"
    with pytest.raises(RuntimeError, match=r"cannot be packed, since Llama4.*\nhint"):
        PackedLoader(texts(), BUDGET, model=kinds.unpackable(), layout="packed")


def test_all_models_of_a_list_must_be_exact():
    models = [tiny("llama"), kinds.unpackable()]
    assert PackedLoader(texts(), BUDGET, model=models).layout == "padded"


@pytest.mark.parametrize(
    ("kind", "message"),
    [("llama", None), ("hybrid", None), ("place in the batch", "layout='padded'")],
)
def test_a_model_without_weights_is_checked_before_the_first_pass(kind, message):
    real = kinds.make(kind).model
    with torch.device("meta"):
        model = type(real)(real.config)
    loader = PackedLoader(texts(), BUDGET, model=model)
    model.to_empty(device="cpu").load_state_dict(real.state_dict())
    for ours, theirs in zip(model.buffers(), real.buffers(), strict=True):
        ours.copy_(theirs)
    if message:
        with pytest.raises(RuntimeError, match=message):
            next(iter(loader))
    else:
        assert model(**next(iter(loader))).loss.isfinite()


def test_adapters_that_come_after_the_loader_are_refused():
    import peft

    model = tiny("llama")
    loader = PackedLoader(texts(), BUDGET, model=model)
    peft.get_peft_model(model, peft.LoraConfig())
    with pytest.raises(RuntimeError, match="make the loader last"):
        next(iter(loader))


@pytest.mark.parametrize("options", [{}, {"cost": "measured"}])
@pytest.mark.parametrize("kind", ["lora", "hybrid"])
def test_making_the_loader_leaves_no_trace(kind, options):
    case = kinds.make(kind)
    model = case.model.train()
    next(iter(model.children())).eval()
    kinds.backward_alone(case)

    def everything():
        tensors = [*model.state_dict().values(), torch.get_rng_state()]
        tensors += [p.grad for p in model.parameters() if p.grad is not None]
        modes = [module.training for module in model.modules()]
        versions = [p._version for p in model.parameters()]
        draws = random.getstate(), np.random.get_state()[1].tolist()
        return [t.tolist() for t in tensors], modes, versions, draws, model.config.to_dict()

    before = everything()
    PackedLoader(case.rows, BUDGET, model=model, **options)
    assert everything() == before


def test_the_check_leaves_nothing_in_autocasts_cache():
    case = kinds.make("lora")
    with torch.autocast("cpu", torch.bfloat16):
        got = trained(case.model, pack_step(case.rows, BUDGET, model=case.model))
    want = kinds.expected("lora")
    assert (got - want).norm() < 0.05 * want.norm()


def test_ordinary_use_copying_and_saving_are_as_before(tmp_path):
    case = kinds.make("sliding window")
    model, plain = case.model, copy.deepcopy(case.model)
    step, prompt = one_step(model, case.rows), torch.randint(3, 150, (2, 20))
    want = trained(model, step)

    assert model.config._attn_implementation == plain.config._attn_implementation
    options = {"max_new_tokens": 5, "attention_mask": torch.ones_like(prompt)}
    assert torch.equal(model.generate(prompt, **options), plain.generate(prompt, **options))
    ordinary = {"input_ids": prompt, "labels": prompt, "num_items_in_batch": 7}
    assert model(**ordinary).loss == plain(**ordinary).loss
    for name, each in {"ours": model, "plain": plain}.items():
        each.save_pretrained(tmp_path / name)
    for file in (tmp_path / "plain").iterdir():
        assert file.read_bytes() == (tmp_path / "ours" / file.name).read_bytes()

    torch.save(model, file := io.BytesIO())
    for twin in copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        assert torch.equal(trained(twin, step), want)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_call_that_is_cut_short_leaves_the_model_usable(error):
    def fail(*_):
        raise error

    case = kinds.make("llama")
    batch, prompt = one_step(case.model, case.rows)[0], torch.randint(3, 150, (2, 9))
    want = case.model(prompt).logits
    with case.model.model.layers[1].mlp.register_forward_hook(fail), pytest.raises(error):
        case.model(**batch)
    assert torch.equal(case.model(prompt).logits, want)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", ["sliding window", "lora"])
def test_activation_checkpointing(kind, reentrant):
    case = kinds.make(kind)
    case.model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    case.model.enable_input_require_grads()
    got = trained(case.model.train(), one_step(case.model, case.rows))
    assert_same_gradient(got, kinds.expected(kind))


@pytest.mark.parametrize("kind", ["llama", "classifier"])
def test_a_compiled_model(kind):
    case = kinds.make(kind)
    model = torch.compile(case.model, backend="eager")
    assert_same_gradient(trained(model, one_step(model, case.rows)), kinds.expected(kind))


def test_an_ordinary_call_still_compiles_whole():
    case, prompt = kinds.make("llama"), torch.randint(3, 150, (2, 9))
    one_step(case.model, case.rows)
    compiled = torch.compile(case.model, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(prompt, use_cache=False).logits, case.model(prompt).logits)


def test_rounding_in_a_mixture_of_experts_refuses_nothing():
    for seed in range(8):
        torch.manual_seed(seed)
        model = tiny("mixtral", num_local_experts=16, num_hidden_layers=6).to(torch.bfloat16)
        assert PackedLoader(texts(), BUDGET, model=model).layout == "packed"


@pytest.mark.parametrize("kind", ["alibi", "state space", "hybrid"])
def test_rounding_hides_no_leak_of_a_model_without_hooks(kind):
    with pytest.raises(RuntimeError, match=r"see each other|cannot run packed"):
        check_isolation(kinds.make(kind).model.bfloat16(), max_tokens=BUDGET)


@pytest.mark.parametrize("kind", ["activated lora", "place in the batch"])
def test_rounding_hides_no_fault(kind):
    case = kinds.make(kind)
    assert PackedLoader(case.rows, BUDGET, model=case.model.bfloat16()).layout == "padded"


def test_only_the_first_rank_says_the_layout(caplog):
    with caplog.at_level(logging.WARNING, "lockstep"):
        PackedLoader(texts(), BUDGET, model=tiny("llama"), num_replicas=2, rank=1)
    assert not caplog.records


def padding_tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0}, unk_token="<pad>"))
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>")


def test_a_collator_that_makes_its_own_labels():
    model, rows = support.make_model(), [{"input_ids": list(range(3, 3 + n))} for n in (4, 9, 6)]
    want = trained(model, one_step(model, rows))
    model.zero_grad()
    collate = hf.DataCollatorForLanguageModeling(padding_tokenizer(), mlm=False)
    assert_same_gradient(trained(model, one_step(model, rows, collate_fn=collate)), want)

    with pytest.raises(ValueError, match=r"collate_fn fails on rows with input_ids, labels"):
        one_step(model, rows, collate_fn=hf.DataCollatorWithPadding(padding_tokenizer()))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"input_ids": [3, 4, 5], "assistant_masks": [0, 0, 0]}, "no row has a token to train on"),
        ({"input_ids": [3, 4, 5, 6], "labels": [4, 5, 6, 7]}, "shifts its labels itself"),
        ({"input_ids": [3, 50_000]}, "has the token 50,000"),
        ({"chosen_ids": [3], "rejected_ids": [4]}, "a preference pair"),
    ],
)
def test_mistakes_in_the_data_are_named(row, cause):
    with pytest.raises(ValueError, match=cause):
        PackedLoader([row] * 3, BUDGET, model=support.make_model())
