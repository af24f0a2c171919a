"""Samples cut across real ranks, beside each sample alone."""

import random
import tempfile
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import kinds
import lockstep
from forked import error_of, fork, join_as_launched
from kinds import assert_same_gradient, gradient
from lockstep._data.batches.collator import PackedCollator
from lockstep._data.batches.segmenting import Segmenting
from lockstep._data.plans.placement import NO_FILLER, Sample, place
from lockstep._data.plans.prefixes import Prefixes
from lockstep._data.rows.format import Format
from lockstep._data.rows.read import read_rows
from lockstep._data.rows.row import Rows
from lockstep._distributed import exchange_group
from lockstep._model.exchange import Exchange
from support import backward_unpacked, make_model, make_rows, weights
from trees import by_sample, log_probs_alone, make_trees

CPU = torch.device("cpu")
LONG = 100, 7, 45, 12  # against a budget of 64


def summed(model):
    total = gradient(model)
    dist.all_reduce(total)
    return total


def alone(model, rows):
    backward_unpacked(model, rows)
    return gradient(model)


def check_log_probs(model, batch, rows):
    """Return the rows that a batch owns, and add their part of the step's gradient."""
    scores = lockstep.log_probs(model, batch)
    (-scores.sum() / batch.get("num_items_in_batch", 1)).backward()
    owned = by_sample(batch, scores)
    for number, own in owned:
        torch.testing.assert_close(own, log_probs_alone(model, rows[number]))
    return [number for number, _ in owned]


def scatter(draw, rows, ranks):
    """Cut a tree anywhere, and give the pieces to any rank. The planner would never be so wild."""
    tree = Prefixes.find([0] * len(rows), lambda numbers: [rows[n] for n in numbers], Format())
    batches = [[(Sample(rank, 0, 0), 0, 1)] for rank in range(ranks)]  # so that none is empty
    for i, (number, shared) in enumerate(zip(tree.order, tree.shared.tolist(), strict=True)):
        length = len(rows[number]["input_ids"])
        cuts = [shared, *(n for n in range(shared + 1, length) if draw.random() < 0.2)]
        for start, stop in zip(cuts, [*cuts[1:], length], strict=True):
            draw.choice(batches).append((Sample(NO_FILLER, 0, i), start, stop))
    return [draw.sample(batch, len(batch)) for batch in batches], tree.order


def random_cuts(rank, ranks):
    for seed in range(12):
        draw = random.Random(seed)
        window = draw.choice([None, 1, 3, 8])
        attention = draw.choice(["sdpa", "eager"])
        model = make_model("mistral", sliding_window=window, attn_implementation=attention)
        rows = read_rows(make_trees(seed, 1, draw.randint(1, 5)), str, Format())
        lockstep.pack_step(rows, 200, model=model, groups=[0] * len(rows), share_prefixes=True)
        batches, order = scatter(draw, rows, ranks)
        samples, placement = place(batches, rank, whole_groups=draw.random() < 0.5)
        filler = {"input_ids": [1], "labels": [-100], "number": -1}
        served = [rows[order[s.row]] if s.filler_rank == NO_FILLER else filler for s in samples]
        batch = Segmenting(PackedCollator(columns=["number"]))(Rows(served, Format(), placement))
        if placement:
            batch["past_key_values"].connect(dist.group.WORLD)
        scores = lockstep.log_probs(model, batch)
        scores.sum().backward()
        got = summed(model)
        for number, own in by_sample(batch | {"is_filler": False}, scores):
            if number >= 0:
                torch.testing.assert_close(own, log_probs_alone(model, rows[number]))
        sum(log_probs_alone(model, row).sum() for row in rows).backward()
        torch.testing.assert_close(got, gradient(model), atol=1e-4, rtol=1e-4)


def planned_steps(rank, ranks):
    model, cut = make_model(), 0
    for seed in range(12):
        draw = random.Random(seed)
        size = draw.randint(1, 4)
        rows = make_trees(seed, draw.randint(1, 3), size, longest=12 * ranks)
        options = {"group_size": size, "share_prefixes": seed % 3 > 0, "divide_groups": seed % 2}
        budget = 12 if options["divide_groups"] else 12 * size
        batches = lockstep.pack_step(
            rows, budget, model=model, context_parallel=True, columns=["number"], **options
        )
        want = alone(model, rows)
        for batch in batches:
            assert 0 < batch["input_ids"].numel() <= budget
            model(**batch).loss.backward()
            cut += "past_key_values" in batch
        torch.testing.assert_close(summed(model), want)

        owned = [number for batch in batches for number in check_log_probs(model, batch, rows)]
        torch.testing.assert_close(summed(model), want)
        assert options["divide_groups"] or set(Counter(n // size for n in owned).values()) <= {size}
        everywhere = [None] * ranks
        dist.all_gather_object(everywhere, owned)
        assert sorted(n for own in everywhere for n in own) == list(range(len(rows)))
    assert cut > 6


def properties(rank, ranks):
    random_cuts(rank, ranks)
    planned_steps(rank, ranks)
    return True


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_random_trees_and_cuts(ranks):
    assert fork(ranks, properties, ranks) == [True] * ranks


def long_case(kind):
    case = kinds.make(kind)
    case.rows = kinds.texts(LONG)
    return case


def own_loop(model, rows, **options):
    loader = lockstep.PackedLoader(
        rows, 64, model=model, context_parallel=True, gradient_accumulation_steps=2, **options
    )
    (step,) = loader.steps()
    for batch in step:
        (model(**batch).loss * loader.num_replicas).backward()
    return gradient(model)


def ddp(case):
    return own_loop(DistributedDataParallel(case.model, find_unused_parameters=True), case.rows)


def fsdp(case):
    mesh = init_device_mesh("cpu", (2,))
    for module in *case.model.model.layers, case.model:
        fully_shard(module, mesh=mesh)
    return own_loop(case.model, case.rows, num_workers=1)


def checkpointed(way, reentrant):
    def run(case):
        case.model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return way(case)

    return run


def trained(case, kind=None, config=None, **given):
    from transformers import TrainingArguments

    before = weights(case.model)
    sgd = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "max_steps": 1, "bf16": False}
    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "use_cpu": True}
    given.update(max_tokens=64, packing_kwargs={"context_parallel": True}, train_dataset=case.rows)
    with tempfile.TemporaryDirectory() as directory:
        args = (config or TrainingArguments)(
            directory, gradient_accumulation_steps=2, **sgd | quiet
        )
        (kind or lockstep.PackedTrainer)(case.model, args=args, **given).train()
    return before - weights(case.model)


def sft(case):
    import trl
    from datasets import Dataset

    from test_trl import tokenizer

    class PackedSFTTrainer(lockstep.PackedTrainer, trl.SFTTrainer):
        pass

    case.rows = Dataset.from_list(case.rows)
    return trained(case, PackedSFTTrainer, trl.SFTConfig, processing_class=tokenizer())


WAYS = {
    **{kind: (kind, ddp) for kind in ("eager", "sliding window", "soft cap", "sinks", "chunks")},
    "DDP": ("llama", ddp),
    "LoRA": ("lora", ddp),
    "FSDP2": ("llama", fsdp),
    "FSDP2, checkpointed": ("sliding window", checkpointed(fsdp, reentrant=False)),
    "Trainer, checkpointed": ("llama", checkpointed(trained, reentrant=True)),
    "SFTTrainer": ("llama", sft),
    "hybrid": ("hybrid", ddp),
}


def refusal(kind, **settings):
    model = kinds.tiny("llama", **settings) if settings else kinds.make(kind).model
    return error_of(lambda: own_loop(model, kinds.texts(LONG)))


def sent_rows(lengths, **settings):
    """Return how many rows this rank sends in each exchange of a forward pass."""
    model, sent, call = make_model("mistral", **settings), [], Exchange.__call__
    (batch,) = lockstep.pack_step(
        [[1] * n for n in lengths], 64, model=model, context_parallel=True
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Exchange, "__call__", lambda *a: sent.append(len(a[1])) or call(*a))
        model(**batch)
    return sent


def on_two_ranks(rank):
    join_as_launched(rank, 2)
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    results = {
        "apart": refusal("alibi"),
        "place": refusal("place in the batch"),
        "rope": refusal("llama", rope_parameters=rope, max_position_embeddings=80),
        "unreachable": error_of(
            lambda: own_loop(make_model(), make_rows(9), num_replicas=3, rank=rank)
        ),
        "timeout": exchange_group(dist.group.WORLD)._get_backend(CPU).options._timeout.seconds,
        "nothing cut": sent_rows([20] * 4),
        "window": sent_rows([128], sliding_window=5),
    }
    return results | {name: way(long_case(kind)).tolist() for name, (kind, way) in WAYS.items()}


@pytest.fixture(scope="module")
def results():
    return fork(2, on_two_ranks)


@pytest.mark.parametrize("name", WAYS)
def test_a_sample_longer_than_the_budget_has_its_own_gradient(results, name):
    case = long_case(WAYS[name][0])
    kinds.backward_alone(case)
    want = gradient(case.model)
    for result in results:
        assert_same_gradient(torch.tensor(result[name]), want)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("apart", "must stay whole, since BloomForCausalLM runs BloomAttention on each sample"),
        ("place", "must stay whole, since Llama4ForCausalLM scales attention by the place"),
        ("rope", "must stay whole, since LlamaForCausalLM chooses its rotary frequencies"),
        ("unreachable", "context_parallel needs to reach the other ranks"),
    ],
)
def test_refusals(results, name, message):
    assert all(message in result[name] for result in results)


def test_exchanges_have_the_timeout_of_the_ranks_group(results):
    assert [result["timeout"] for result in results] == [120, 120]


def test_only_keys_that_are_seen_are_sent(results):
    assert [result["nothing cut"] for result in results] == [[], []]
    _, *layers = map(sum, zip(*(result["window"] for result in results), strict=True))
    assert len(layers) == 2
    assert all(sent in (4, 8) for sent in layers)


ROWS = [{**row, "number": n} for n, row in enumerate(make_rows(30, longest=70))]


def serve(rank, state, steps, max_tokens, too_long):
    model, seen = make_model(), []
    loader = lockstep.PackedLoader(
        ROWS, max_tokens, model=model, context_parallel=True, columns=["number"], too_long=too_long
    )
    if state:
        loader.load_state_dict(state)
    for _, batch in zip(range(steps), loader, strict=False):
        seen += [(n, len(own)) for n, own in by_sample(batch, lockstep.log_probs(model, batch))]
    return seen, loader.state_dict()


@pytest.mark.parametrize(("too_long", "max_tokens"), [("error", 36), ("split", 16)])
def test_resumes_on_another_number_of_ranks(too_long, max_tokens):
    tokens, state = Counter(), None
    for ranks, steps in (2, 5), (3, 999):
        seen, (state, *_) = zip(
            *fork(ranks, serve, state, steps, max_tokens, too_long), strict=True
        )
        tokens.update(n for own in seen for n, length in own for _ in range(length))
    assert tokens == {row["number"]: len(row["input_ids"]) for row in ROWS}


def test_a_trainer_refuses_what_needs_whole_samples(tmp_path):
    from transformers import TrainingArguments

    args = TrainingArguments(tmp_path, label_smoothing_factor=0.1, use_cpu=True, report_to=[])
    with pytest.raises(ValueError, match="label_smoothing_factor needs each sample's tokens"):
        lockstep.PackedTrainer(
            make_model(), args, max_tokens=8, packing_kwargs={"context_parallel": True}
        )
