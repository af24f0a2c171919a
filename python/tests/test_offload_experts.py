"""Mixtures of experts, which are loaded one expert at a time."""

import gc
from itertools import product

import peft
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch import nn

import lockstep
from lockstep._offload.placement.experts import ExpertSlots
from lockstep._offload.placement.reuse import ReusePredictor
from offloading import (
    IDS,
    drop_from_cache,
    generate,
    in_memory,
    interrupted,
    linux,
    mapped_bytes_in_memory,
    on_meta,
    save,
    size,
    train,
    with_lora,
)
from support import VOCABULARY, make_model

EXPERTS, CHOSEN, LAYERS = 16, 2, 3
LONG = torch.randint(VOCABULARY, (4, 60), generator=torch.Generator().manual_seed(0))
FAMILIES = {
    "mixtral": {"num_local_experts": EXPERTS},  # whose file has a tensor for each expert
    "granitemoe": {"num_local_experts": EXPERTS},  # whose file has the stacks
    "gpt_oss": {"num_local_experts": EXPERTS},  # transposed, and with biases
    "qwen2_moe": {
        "num_experts": EXPERTS,
        "moe_intermediate_size": 48,
        "shared_expert_intermediate_size": 48,
    },
}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    def load(family, budget="90KB", sizes=None, **options):
        directory = tmp_path_factory.mktemp(family)
        shape = {"num_hidden_layers": LAYERS, "num_experts_per_tok": CHOSEN, **(sizes or {})}
        make_model(family, **FAMILIES[family], **shape).save_pretrained(directory)
        model = transformers.AutoModelForCausalLM.from_pretrained(directory, **options)
        return model, lockstep.offload_pretrained(directory, budget=budget, **options)

    return load


def expert_bytes(model):
    stacks = [p for p in model.parameters() if p.dim() == 3]
    return sum(stack.nbytes for stack in stacks) // (LAYERS * EXPERTS)


def bytes_for(offloaded, ids):
    before = offloaded.offload_stats.bytes_read
    with torch.no_grad():
        offloaded(ids)
    return offloaded.offload_stats.bytes_read - before


@pytest.mark.parametrize(
    ("family", "implementation"),
    [
        *product(FAMILIES, [None, "eager"]),
        ("mixtral", "batched_mm"),
    ],
)
def test_results_and_gradients_are_equal_in_less_than_a_stack(pair, family, implementation):
    model, offloaded = pair(family, experts_implementation=implementation)
    assert min(p.nbytes for p in model.parameters() if p.dim() == 3) > 90_000
    assert torch.equal(generate(offloaded, 4), generate(model, 4))
    with torch.inference_mode():
        assert torch.equal(offloaded(LONG).logits, model(LONG).logits)

    def adapted(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        return peft.get_peft_model(model.train(), config)

    assert torch.equal(train(adapted(offloaded), family, 2), train(adapted(model), family, 2))


@pytest.mark.parametrize("family", ["mixtral", "granitemoe"])
def test_experts_that_are_read_in_whole_pages_are_equal_cold_and_warm(pair, family):
    sizes = {"hidden_size": 256, "intermediate_size": 260, "num_hidden_layers": 2}
    model, offloaded = pair(family, "4MB", sizes)
    for cold in (True, True, True, False, False):
        if cold:
            drop_from_cache(f"{offloaded.name_or_path}/model.safetensors")
        with torch.no_grad():
            for ids in IDS[:1, :1], IDS:
                assert torch.equal(offloaded(ids).logits, model(ids).logits)


@pytest.mark.parametrize("implementation", [None, "eager", "batched_mm"])
def test_a_token_reads_only_its_experts_and_finds_them_again(pair, implementation):
    model, offloaded = pair("mixtral", "300KB", experts_implementation=implementation)
    read = [bytes_for(offloaded, torch.tensor([[token]])) for token in (1, 2, 3, 4, 5, 5, 5, 5)]
    row = 32 * 4
    assert 0 < max(read[2:]) <= LAYERS * CHOSEN * expert_bytes(model) + row
    assert read[-1] <= row


def test_a_long_batch_keeps_some_experts_and_asks_for_the_next_layers_early(pair):
    model, offloaded = pair("mixtral", "850KB")
    stats, asked = offloaded.offload_stats, []
    offloaded.model.layers[1].register_forward_pre_hook(lambda *_: asked.append(stats.bytes_read))
    read = [bytes_for(offloaded, LONG) for _ in range(4)]
    assert asked[0] >= 2 * EXPERTS * expert_bytes(model)
    assert read[-1] < size(model) / 2  # evicting the least recently used would read it all


def test_a_small_budget_is_told_to_hold_one_expert(pair):
    with pytest.raises(ValueError, match=r"cannot hold \S+gate_up_proj\[0\] and \S+down_proj\[0\]"):
        pair("mixtral", "15KB")
    model, offloaded = pair("mixtral", "19KB")
    assert torch.equal(generate(offloaded, 3), generate(model, 3))


@pytest.mark.parametrize(
    ("lost", "message"),
    [
        ("w1", r"lacks some \S*w1.weight, from which \S+0.mlp.experts.gate_up"),
        ("w2", r"\(15, 32, 48"),
    ],
)
def test_a_missing_expert_is_refused(pair, lost, message):
    directory = pair("mixtral")[1].name_or_path
    tensors = load_file(f"{directory}/model.safetensors")
    del tensors[f"model.layers.0.block_sparse_moe.experts.3.{lost}.weight"]
    save_file(tensors, f"{directory}/model.safetensors")
    with pytest.raises(ValueError, match=message):
        lockstep.offload_pretrained(directory, budget="90KB")


def test_an_adapter_on_the_experts_reads_whole_stacks(pair):
    model, offloaded = (with_lora(model, None) for model in pair("mixtral", "400KB"))
    assert any("experts" in name for name, p in model.named_parameters() if p.requires_grad)
    assert torch.equal(train(offloaded, "mixtral", 3), train(model, "mixtral", 3))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_point_leaves_the_model_correct(pair):
    model, offloaded = pair("mixtral", "150KB", {"num_hidden_layers": 2})
    with torch.no_grad():
        expected = model(IDS[:1, :2]).logits
        for _ in interrupted(lambda: offloaded(IDS), "experts|reuse|routing"):
            assert torch.equal(offloaded(IDS[:1, :2]).logits, expected)


class Stack(nn.Module):
    num_experts = 6

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.randn(6, 8, 8), requires_grad=False)
        self.other = nn.Parameter(torch.randn(6, 8, 8), requires_grad=False)


@pytest.mark.parametrize(
    "use",
    [
        lambda w: w[-1] * 2,
        lambda w: w[2].T[1:] + w[4][:7],
        lambda w: w.transpose(1, 2)[3][5] * 2,
        lambda w: w.transpose(0, 2)[3] * 2,
        lambda w: w[:, 3] * 2,
        lambda w: w[2:][1] * 2,
        lambda w: w[3].as_strided((2, 2), (1, 1), 5) * 2,
        lambda w: w.bfloat16()[1] * 2,
        lambda w: w[1].unsafe_split(4)[1],
        lambda w: w[torch.tensor([[5, -1], [0, 2]])],
        lambda w: w[torch.tensor([1, 2]), torch.tensor([3, 4])],
        lambda w: w[torch.arange(6) > 3],
        lambda w: w.clone(),
        lambda w: w.sum(0),
    ],
)
def test_a_stack_is_a_tensor_like_any_other(tmp_path, use):
    model = Stack()
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    with torch.device("meta"):
        offloaded = Stack()
    lockstep.offload(offloaded, tmp_path, budget=2000)
    made = use(offloaded.w)
    offloaded.other.sum()
    assert torch.equal(made, use(model.w))


class LargeExperts(nn.Module):
    """Sums one row of each chosen expert over two layers. An expert takes 1 MiB."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Module() for _ in range(2))
        for layer in self.layers:
            layer.num_experts = EXPERTS
            layer.w = nn.Parameter(torch.randn(EXPERTS, 512, 512), requires_grad=False)
            layer.bias = nn.Parameter(torch.randn(512), requires_grad=False)

    def forward(self, chosen=range(EXPERTS)):
        return sum(layer.w[torch.tensor(chosen)][:, 7] + layer.bias for layer in self.layers)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    file = save(tmp_path_factory.mktemp("large") / "model.safetensors", LargeExperts)
    return file, in_memory(file, LargeExperts)


@linux
def test_a_long_batch_reads_warm_experts_within_the_budget_and_keeps_the_others(large):
    file, expected, resident = large[0], large[1](), []
    offloaded = lockstep.offload(on_meta(LargeExperts), file, budget="5MiB")
    for _ in range(3):
        before = offloaded.offload_stats.bytes_read
        assert torch.equal(offloaded(), expected)
    assert 28 * 2**20 <= offloaded.offload_stats.bytes_read - before <= 30 * 2**20

    def measure(expert, matrix):
        matrix.sum()
        resident.append(mapped_bytes_in_memory(file) - of_the_model_in_memory)

    del offloaded
    gc.collect()
    of_the_model_in_memory = mapped_bytes_in_memory(file)
    offloaded = lockstep.offload(on_meta(LargeExperts), file, budget="5MiB")
    offloaded.layers[0].w._for_each_expert(range(EXPERTS), measure)
    if not any(resident):
        pytest.skip("this file system grants no leases, so nothing is mapped")
    assert 2**20 <= max(resident) <= 5 * 2**20


def test_a_long_batch_survives_a_writer_ctrl_c_and_a_cold_cache(large):
    file, chosen = large[0], range(3, 11)
    expected = large[1](chosen)
    offloaded = lockstep.offload(on_meta(LargeExperts), file, budget="5MiB")
    with open(file, "r+b"):
        assert torch.equal(offloaded(chosen), expected)
    for _ in interrupted(lambda: offloaded(chosen), "sweep|experts"):
        assert torch.equal(offloaded((10, 3)), expected[[-1, 0]])
    drop_from_cache(file)
    assert torch.equal(offloaded(chosen), expected)


def test_scored_batches_share_each_expert(large):
    file, model = large
    offloaded = lockstep.offload(on_meta(LargeExperts), file, budget="20MiB")
    batches = [range(EXPERTS), range(9), range(4, EXPERTS)]
    for _ in range(3):
        before = offloaded.offload_stats.bytes_read
        assert all(map(torch.equal, lockstep.score(offloaded, batches), map(model, batches)))
    assert offloaded.offload_stats.bytes_read - before <= size(model)


visits = st.tuples(st.integers(0, 2), st.lists(st.integers(0, 5), unique=True), st.integers(1, 9))


@settings(max_examples=100)
@given(st.lists(visits, max_size=20))
def test_chosen_experts_get_distinct_slots_and_keep_those_they_had(visits):
    predictor = ReusePredictor(3, 6)
    cache = ExpertSlots(predictor, 1)
    for layer, chosen, count in visits:
        cache.resize(count)
        predictor.record(layer, chosen)
        had, chosen = cache.assigned(layer), chosen[:count]
        slots = dict(zip(chosen, cache.assign(layer, chosen), strict=True))
        assert len(set(slots.values()) & set(range(count))) == len(chosen)
        assert all(had.get(expert, slot) == slot for expert, slot in slots.items())
        assert slots.items() <= cache.assigned(layer).items()
