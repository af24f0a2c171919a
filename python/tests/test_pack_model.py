"""Compares a model under pack_model with the plain model, in one process."""

import copy
import gc
import importlib
import io
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import kinds
from calls import assert_same, counting, forked_rows, labelled, padded, results
from kinds import gradient, tiny
from lockstep import PackedLoader, pack_model
from test_models import long_rope
from trees import distinct_tokens, make_trees

ROWS = forked_rows()
BATCH = labelled(padded(ROWS))
# The third and the fifth row share 18 and 12 tokens with the first.
DISTINCT = sum(map(len, ROWS)) - 18 - 12

PACKED = {"llama", "eager", "token types", "sliding window", "soft cap", "sinks", "chunks"}
PACKED |= {"router loss", "lora", "prompt tuning", "vision, text only"}
PACKED |= {"alibi", "state space", "hybrid"}
CAUSAL = [*PACKED, "place in the batch", "activated lora", "drops the count"]


def pair(make):
    """Return a model under pack_model, and an equal one that is plain."""
    torch.manual_seed(0)
    plain = make()
    return pack_model(copy.deepcopy(plain)), plain


def llamas(**settings):
    return pair(lambda: tiny("llama", **settings))


def messages(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "lockstep"]


@pytest.mark.parametrize("kind", sorted(CAUSAL))
def test_each_kind_of_model_gives_the_plain_results(kind, caplog):
    model, plain = pair(lambda: kinds.make(kind).model)
    rows = [[*row[:4], 160, 161, *row[6:]] for row in ROWS]  # These tokens activate a LoRA.
    for side in "right", "left", "both":
        if side != "right" and kind == "prompt tuning":
            continue  # Its own tokens would come before the padding, and leave a hole in the mask.
        batch = labelled(padded(rows, side))
        if kind == "prompt tuning":
            batch["labels"][:, 0] = -100
        got, want = results(model, batch), results(plain, batch)
        assert_same(got, want)
        assert (got[3] < 0.8 * want[3]) == (kind in PACKED) or kinds.VERSION_4
    assert len(messages(caplog)) == (kind not in PACKED) or kinds.VERSION_4


MODEL, PLAIN = llamas()


@settings(max_examples=25)
@given(seed=st.integers(0, 999), size=st.integers(1, 6), side=st.sampled_from(["left", "right"]))
def test_random_trees(seed, size, side):
    rows = [[3, 4, *row["input_ids"]] for row in make_trees(seed, 2, size)]
    batch = labelled(padded(rows, side, width=40))
    got = results(MODEL, batch)
    assert_same(got, results(PLAIN, batch))
    distinct, real = distinct_tokens([{"input_ids": row} for row in rows]), sum(map(len, rows))
    assert distinct <= got[3] <= distinct + 0.04 * real + 2


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_prefix_is_computed_once_whatever_the_padding(side):
    assert DISTINCT <= results(MODEL, labelled(padded(ROWS, side)))[3] <= DISTINCT + 1


def test_a_new_model_whose_positions_only_seem_to_be_relative():
    """Hunyuan normalizes its queries and keys after RoPE."""
    model, plain = pair(lambda: tiny("hunyuan_v1_dense"))
    batch = labelled(padded(ROWS, "left"))
    assert_same(results(model, batch), results(plain, batch))


def joined(rows, by):
    """Pack three samples into each of two rows, or all into one."""
    lengths = torch.tensor([len(row) for row in rows])
    if by == "mask":
        halves = [rows[:3], rows[3:]]
        numbers = [[n + 1 for n, row in enumerate(half) for _ in row] for half in halves]
        ids = padded([[token for row in half for token in row] for half in halves])["input_ids"]
        return {"input_ids": ids, "attention_mask": padded(numbers)["input_ids"]}
    batch = {"input_ids": torch.tensor([[token for row in rows for token in row]])}
    if "positions" in by:
        batch["position_ids"] = torch.cat([torch.arange(n) for n in lengths])[None]
    if "bounds" in by:  # TRL repeats the last offset.
        bounds = torch.tensor([0, *lengths, 0, 0]).cumsum(0).int()
        batch |= {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds}
        batch |= {"max_length_q": int(lengths.max()), "max_length_k": int(lengths.max())}
    return batch


@pytest.mark.parametrize("kind", ["llama"] if kinds.VERSION_4 else ["llama", "token types"])
@pytest.mark.parametrize("by", ["positions", "bounds", "positions and bounds", "mask"])
def test_a_batch_that_is_packed_already(kind, by):
    model, plain = pair(lambda: kinds.make(kind).model)
    batch = joined(ROWS, by)
    with counting(model) as tokens:
        logits = model(**batch).logits
    got = logits[batch["attention_mask"] > 0] if by == "mask" else logits[0]
    want = torch.cat([plain(torch.tensor([row])).logits[0] for row in ROWS])
    torch.testing.assert_close(got, want)
    assert tokens[-1] <= DISTINCT + 1


def test_hidden_states_router_logits_and_tuples():
    model, plain = pair(lambda: kinds.make("router loss").model)
    real = BATCH["attention_mask"].bool()
    got, want = (m(**BATCH, output_hidden_states=True) for m in (model, plain))
    torch.testing.assert_close(got.aux_loss, want.aux_loss)
    for name, where in ("hidden_states", real), ("router_logits", real.flatten()):
        for ours, theirs in zip(got[name], want[name], strict=True):
            torch.testing.assert_close(ours[where], theirs[where])
    got, want = (m.model(BATCH["input_ids"], real, return_dict=False) for m in (model, plain))
    assert len(got) == len(want)
    torch.testing.assert_close(got[0][real], want[0][real])


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize(("pad_token", "packs"), [(0, True), (1, False)])
def test_a_reward_head_reads_what_it_did(side, pad_token, packs):
    head = hf.AutoModelForSequenceClassification
    model, plain = pair(lambda: tiny("qwen2", head, num_labels=1, pad_token_id=pad_token))
    batch = padded(ROWS, side) | {"labels": torch.arange(6.0)}
    got, want = results(model, batch), results(plain, batch)
    assert_same(got, want)
    assert (got[3] < want[3]) == (packs or side == "left")


@pytest.mark.parametrize("kind", ["llama", "eager", "token types", "lora"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_labels_that_are_predicted_from_padding(kind, side):
    model, plain = pair(lambda: kinds.make(kind).model)
    batch = padded(ROWS, side)
    masked = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    batch["labels"] = masked if side == "left" else batch["input_ids"]
    got, want = results(model, batch), results(plain, batch)
    assert_same(got, want)
    assert (got[3] < want[3]) == (side == "left" and kind != "eager") or kinds.VERSION_4


@pytest.mark.parametrize("frozen", [False, True])
def test_a_loss_of_the_callers_own_that_reads_padding_is_refused(frozen):
    model = llamas()[0]
    model.model.requires_grad_(not frozen)
    loss = model(**padded(ROWS)).logits.square().mean()
    with pytest.raises(RuntimeError, match=r"outputs at padding.*\nhint: "):
        loss.backward()


def with_a_hole(batch):
    return batch | {"attention_mask": batch["attention_mask"].index_fill(1, torch.tensor(3), 0)}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (with_a_hole, "hides tokens in the middle"),
        (lambda b: b | {"position_ids": torch.arange(40)[None] % 9}, "position_ids restart"),
        (lambda b: b | {"use_cache": True}, "uses a cache"),
        (lambda b: b | {"output_attentions": True}, "attention weights"),
    ],
)
def test_a_call_that_cannot_be_packed_runs_as_it_did_and_says_why_once(change, reason, caplog):
    (model, plain), batch = llamas(attn_implementation="eager"), change(BATCH)
    for _ in range(2):
        assert_same(results(model, batch), results(plain, batch), tolerance=0)
    (message,) = messages(caplog)
    assert reason in message


def test_full_rows_with_nothing_shared_are_left_alone(caplog):
    model, ids = llamas()[0], torch.randint(3, 150, (4, 30))
    with counting(model) as tokens:
        model(ids, torch.ones_like(ids))
    assert (tokens, messages(caplog)) == ([120], [])


@pytest.mark.parametrize("lengths", [(45, 9), (60, 9)])
@pytest.mark.parametrize("width", [None, 64])
def test_long_rope_has_the_frequencies_of_the_padded_batch(lengths, width):
    model, plain = pair(long_rope)
    for side in "right", "left":
        batch = labelled(padded(forked_rows(lengths), side, width))
        got, want = results(model, batch), results(plain, batch)
        assert_same(got, want)
        assert got[3] < want[3]


def test_an_index_that_matters_only_in_long_rows_is_found(caplog):
    def late_tokens_differ(_, args, output):
        return output * (1 + (torch.arange(output.shape[1]) > 700)[:, None])

    model, plain = llamas()
    for each in model, plain:
        each.model.layers[0].mlp.register_forward_hook(late_tokens_differ)
    for lengths, packs in ((40, 9), True), ((300, 200, 250, 90), False):
        batch = labelled(padded(forked_rows(lengths)))
        got, want = results(model, batch), results(plain, batch)
        assert_same(got, want)
        assert (got[3] < want[3]) == packs
    assert "index in a packed row" in caplog.text


class MixesGradients(torch.autograd.Function):
    forward = staticmethod(lambda _, states: states.clone())
    backward = staticmethod(lambda _, gradient: gradient + gradient.roll(1, 1))


@pytest.mark.parametrize("fault", ["training mode", "backward pass"])
def test_a_fault_that_only_training_shows_is_found(fault, caplog):
    def spoil(module, args, output):
        if fault == "backward pass":
            return MixesGradients.apply(output)
        return output + module.training * torch.nn.functional.pad(output, (0, 0, 1, -1))

    model, plain = llamas()
    for each in model, plain:
        each.train().model.norm.register_forward_hook(spoil)
    assert_same(results(model, BATCH), results(plain, BATCH), tolerance=0)
    assert "runs unpacked" in caplog.text


@pytest.mark.parametrize("before", [False, True])
@pytest.mark.parametrize("checkpointing", [None, "reentrant", "not reentrant"])
def test_adapters_and_checkpointing(before, checkpointing):
    def make(pack):
        torch.manual_seed(0)
        model = tiny("llama")
        if checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
            model.enable_input_require_grads()
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
        if before:
            return pack(peft.get_peft_model(model, config)).train()
        return peft.get_peft_model(pack(model), config).train()

    got = results(make(pack_model), BATCH)
    assert_same(got, results(make(lambda model: model), BATCH))
    assert got[3] == DISTINCT


def test_embeddings_in_place_of_ids():
    found = []
    for model in llamas():
        embeddings = model.get_input_embeddings()(BATCH["input_ids"])
        found.append(results(model, BATCH | {"input_ids": None, "inputs_embeds": embeddings}))
    assert_same(*found)
    assert found[0][3] == sum(map(len, ROWS))


def test_neftune_adds_the_same_noise():
    home = "trainer_utils" if kinds.VERSION_4 else "integrations.neftune"
    add_noise = importlib.import_module(f"transformers.{home}").neftune_post_forward_hook

    found = []
    for model in llamas():
        model.train().get_input_embeddings().neftune_noise_alpha = 5.0
        model.get_input_embeddings().register_forward_hook(add_noise)
        torch.manual_seed(1)
        found.append(results(model, BATCH))
    assert_same(*found)
    assert found[0][3] < found[1][3]


def test_copies_of_a_row_get_dropout_of_their_own():
    model = pack_model(tiny("llama", attention_dropout=0.3)).train()
    with counting(model) as tokens:
        first, second = model(**padded(ROWS * 2)).logits[[0, 6]]
    assert tokens[-1] == 2 * DISTINCT
    assert not torch.allclose(first[5], second[5])


def test_the_check_leaves_no_trace():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    settings = {"rope_scaling" if kinds.VERSION_4 else "rope_parameters": rope}
    model, plain = llamas(max_position_embeddings=16, **settings)
    states = []
    for each in model, plain:
        torch.manual_seed(1)
        random.seed(1)
        found = results(each.train(), BATCH)
        modes, hooks = zip(
            *((m.training, len(m._forward_hooks)) for m in each.modules()), strict=True
        )
        rotary = each.model.rotary_emb
        inner = hooks[2:-1]  # pack_model has hooks on the model, the backbone and the head
        states.append((found, modes, inner, rotary.inv_freq.tolist(), random.random()))
        states[-1] += torch.rand(()), int(rotary.max_seq_len_cached)
    assert_same(states[0][0], states[1][0])
    assert states[0][1:] == states[1][1:]


def test_generating_and_a_cache_that_was_not_asked_for():
    (model, plain), prompts = llamas(), padded(ROWS, "left")
    for options in {}, {"use_cache": False}:
        with counting(model) as tokens:
            got = model.generate(**prompts, max_new_tokens=3, **options)
        assert tokens[0] == prompts["input_ids"].numel()
        assert torch.equal(got, plain.generate(**prompts, max_new_tokens=3, **options))

    def next_logits(model):
        cache = copy.deepcopy(model(**prompts).past_key_values)
        mask = torch.nn.functional.pad(prompts["attention_mask"], (0, 1), value=1)
        return model(torch.full((6, 1), 5), mask, past_key_values=cache).logits

    with torch.no_grad():
        for _ in range(2):
            assert torch.equal(next_logits(model), next_logits(plain))


def test_saving_and_copying(tmp_path):
    model, plain = llamas()
    want = results(model, BATCH)
    for name, each in {"ours": model, "plain": plain}.items():
        each.save_pretrained(tmp_path / name)
    for file in (tmp_path / "plain").iterdir():
        assert file.read_bytes() == (tmp_path / "ours" / file.name).read_bytes()
    torch.save(pack_model(model), file := io.BytesIO())
    for twin in copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        got = results(twin, BATCH)
        assert_same(got, want, tolerance=0)
        assert got[3] == DISTINCT


def test_threads_and_interrupts_disturb_no_other_call():
    (model, plain), start = llamas(), threading.Barrier(3)
    batches = [padded(ROWS), padded(ROWS[1:], "left"), padded([ROWS[0]])]

    def work(batch):
        real, want = batch["attention_mask"].bool(), plain(**batch).logits
        start.wait()
        for _ in range(20):
            torch.testing.assert_close(model(**batch).logits[real], want[real])

    def interrupt(*_):
        raise KeyboardInterrupt

    with model.model.layers[1].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(**BATCH)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, batches))


def test_scoring_under_inference_mode_and_then_training_under_autocast():
    model, plain = llamas()
    with torch.inference_mode():
        torch.testing.assert_close(model(**BATCH).loss, plain(**BATCH).loss)
    with torch.autocast("cpu", torch.bfloat16):
        got, want = results(model, BATCH), results(plain, BATCH)
    assert_same(got, want, tolerance=0.03)
    assert got[3] == DISTINCT


def test_a_call_keeps_nothing_alive():
    model = llamas()[0]
    gc.disable()
    try:
        states = weakref.ref(model.model(**padded(ROWS)).last_hidden_state)
        assert states() is None
    finally:
        gc.enable()


def test_a_first_call_under_checkpointing_and_one_under_torch_func():
    model, plain = llamas()
    checkpoint(lambda: model(**BATCH, use_cache=False).loss, use_reentrant=False).backward()
    want = results(plain, BATCH)[2]
    kinds.assert_same_gradient(gradient(model), want)
    loss = torch.func.grad(
        lambda weights: torch.func.functional_call(model, weights, (), BATCH).loss
    )
    found = loss(dict(model.named_parameters())).values()
    kinds.assert_same_gradient(torch.cat([part.flatten() for part in found]), want)


def test_a_question_answering_head_reads_padding():
    model, plain = pair(lambda: tiny("llama", hf.AutoModelForQuestionAnswering))
    batch = padded(ROWS) | dict.fromkeys(["start_positions", "end_positions"], torch.arange(6))
    assert model(**batch).loss == plain(**batch).loss


def test_an_adapter_that_is_still_zero_and_depends_on_absolute_positions():
    config = peft.AdaptionPromptConfig(adapter_len=3, adapter_layers=2, task_type="CAUSAL_LM")
    model, plain = pair(lambda: peft.get_peft_model(tiny("llama"), config))
    batch = labelled(padded(ROWS, "left"))
    assert_same(results(model, batch), results(plain, batch))


def test_a_compiled_model():
    model, plain = llamas()
    compiled = torch.compile(model, backend="eager")
    for batch in BATCH, labelled(padded(ROWS[:4], "left")):
        assert_same(results(compiled, batch), results(plain, batch))


def test_the_loaders_batches_pass_through():
    model, rows = llamas()[0], kinds.texts()
    for layout in "packed", "padded":
        options = {"layout": layout, "gradient_accumulation_steps": 5}
        for batch in PackedLoader(rows, kinds.BUDGET, model=model, **options):
            model(**batch).loss.backward()
        got = gradient(model)
        kinds.backward_alone(kinds.Case(model, "", rows))
        kinds.assert_same_gradient(got, gradient(model))


@pytest.mark.parametrize(
    "make", [lambda: torch.nn.Linear(2, 2), lambda: kinds.t5().model, lambda: kinds.tagger().model]
)
def test_a_model_that_is_no_causal_transformer_is_returned_with_a_warning(make, caplog):
    model = make()
    assert pack_model(model) is model
    (message,) = messages(caplog)
    assert "runs unpacked, since it" in message


def test_without_a_fallback_what_cannot_be_packed_is_an_error():
    with pytest.raises(RuntimeError, match="Linear cannot be packed, since it holds no transf"):
        pack_model(torch.nn.Linear(2, 2), fallback=False)
    model, plain = llamas()
    assert pack_model(model, fallback=False) is model
    torch.testing.assert_close(model(**BATCH).loss, plain(**BATCH).loss)
    holes = BATCH["attention_mask"].index_fill(1, torch.tensor(1), 0)
    with pytest.raises(RuntimeError, match=r"a call of .* cannot be packed, since its attention_m"):
        model(**BATCH | {"attention_mask": holes})
    leaking = pack_model(tiny("llama"), fallback=False)
    leaking.model.norm.register_forward_hook(lambda _, __, states: states + states.mean())
    with pytest.raises(RuntimeError, match="LlamaForCausalLM cannot be packed, since it "):
        leaking(**BATCH)
