import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import MambaConfig

from kinds import BUDGET, texts, tiny
from lockstep import Cost, PackedLoader, PackedSampler
from lockstep._data import measured_cost
from support import all_ranks, make_lengths


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"vocab_size": 5000}),
        ("qwen3", {"head_dim": 32, "num_key_value_heads": 1}),
        ("mixtral", {"num_local_experts": 8, "experts_implementation": "eager"}),
    ],
)
def test_the_config_gives_the_ratio_that_a_count_of_operations_does(family, settings):
    model = tiny(family, attn_implementation="eager", **settings)

    def flops(length):
        with FlopCounterMode(display=False) as counter:
            model(torch.ones(1, length, dtype=torch.long))
        return counter.get_total_flops()

    cost = Cost.from_config(model.config)
    assert cost(600) / cost(50) == pytest.approx(flops(600) / flops(50), rel=0.02)
    # Eager attention scores the pairs that a CPU's causal kernel skips.
    on_cpu = Cost.from_config(model.config, on_cpu=True)
    assert on_cpu.token == pytest.approx(2 * cost.token, abs=1)


def test_windows_and_layers_without_attention():
    kinds = ["sliding_attention"] * 3 + ["full_attention"]
    config = tiny("gemma3_text", num_hidden_layers=4, layer_types=kinds, sliding_window=10).config
    cost = Cost.from_config(config)
    assert (cost.square, cost.windowed, cost.window) == (4, 12, 10)
    assert cost(30) == 30 * cost.token + 4 * 900 + 12 * (900 - 400)
    assert Cost.from_config(MambaConfig()) == Cost(token=1)


def test_layers_may_differ_in_size():
    assert Cost.from_config(tiny("gemma4_text", vocab_size_per_layer_input=200).config).token > 1


def test_the_planner_balances_what_the_cost_says():
    cost, lengths = (
        Cost(sample=300, token=5, windowed=1, window=20),
        np.array(make_lengths(400, 90)),
    )
    costs = np.array(
        [[cost(lengths[b]).sum() for b in s] for s in all_ranks(lengths, 900, 4, cost=cost)]
    )
    busy = PackedSampler(lengths, 900, 4, 0, cost=cost).summary()["busy"]
    assert costs.mean() / costs.max(axis=0).mean() == pytest.approx(busy)
    assert busy > 0.99


@pytest.mark.parametrize("true", [Cost(sample=8000, token=3200, square=16), Cost(token=16)])
def test_a_measurement_finds_the_cost_and_the_state_keeps_it(monkeypatch, true):
    def make(cost):
        def timed(model, batches):
            return [(cost(b["cu_seq_lens_q"].diff()).sum() + 7000) * 1e-9 for b in batches]

        monkeypatch.setattr(measured_cost, "time_batches", timed)
        return PackedLoader(rows, BUDGET, model=tiny("llama"), cost="measured")

    rows = texts(make_lengths(60, 100), prompt=1)
    loader, resumed = make(true), make(Cost(token=50, square=16))
    assert loader.cost == true != resumed.cost
    batches = iter(loader)
    next(batches)
    state = loader.state_dict()
    earlier = make(Cost(token=50, square=16))
    earlier.load_state_dict(state | {"cost": state["cost"][:5]})  # as saved before Cost.image
    assert earlier.cost == true
    resumed.load_state_dict(state)
    assert resumed.cost == true
    assert [b["input_ids"].tolist() for b in resumed] == [b["input_ids"].tolist() for b in batches]
