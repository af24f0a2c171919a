import pytest
import torch

import kinds
from lockstep import PackedCollator, check_isolation
from support import make_model


def collator_with(**changes):
    """Return PackedCollator with some keys replaced, or left out where None."""

    def collate(rows):
        batch = PackedCollator()(rows)
        for name, change in changes.items():
            batch.pop(name, None)
            if change:
                batch[name] = change(batch)
        return batch

    return collate


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "qwen3", "gemma2", "gpt_neox"])
def test_passes_a_model_until_its_cache_is_on(family, dtype):
    model = make_model(family).to(dtype)
    check_isolation(model)
    check_isolation(model, PackedCollator(align=8))
    if family == "gemma2" and kinds.VERSION_4:  # which makes no cache in training mode
        return
    with pytest.raises(RuntimeError, match=r"see each other: with a cache.*\n.*use_cache=False"):
        check_isolation(model, collator_with(use_cache=None))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("family", "cause"),
    [
        ("mpt", "its eager attention ignores the boundaries"),
        ("mamba", "layers that carry state along the sequence .*MambaMixer"),
    ],
)
def test_names_an_architecture_that_leaks(family, cause, dtype):
    with pytest.raises(RuntimeError, match=f"lets packed samples see each other: {cause}"):
        check_isolation(make_model(family).to(dtype))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"position_ids": None}, "the batch has no position_ids"),
        ({"attention_mask": lambda b: torch.ones_like(b["input_ids"])}, "a 2-D attention_mask"),
    ],
)
def test_names_a_collator_that_leaks(changes, cause):
    with pytest.raises(RuntimeError, match=cause):
        check_isolation(make_model(), collator_with(**changes))


class CountsPositionsItself(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = torch.nn.Embedding(50, 8), torch.nn.Embedding(1024, 8)

    def forward(self, input_ids, **unused):
        return self.tokens(input_ids) + self.positions(torch.arange(input_ids.shape[1]))


def test_names_positions_that_do_not_restart():
    with pytest.raises(RuntimeError, match="its positions do not restart"):
        check_isolation(CountsPositionsItself())


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("place in the batch", "its place in the batch matters"),
        ("activated lora", "other outputs when it is packed"),
        ("router loss", "does not return the batch's summed loss"),
    ],
)
def test_finds_what_short_random_samples_do_not_show(kind, message):
    case = kinds.make(kind)
    with pytest.raises(RuntimeError, match=f"{message}.*\nhint: pass it to PackedLoader"):
        check_isolation(case.model, dataset=case.rows, max_tokens=kinds.BUDGET)


@pytest.mark.skipif(kinds.VERSION_4, reason="the model takes no packed batch at all")
def test_finds_a_model_that_drops_the_label_count():
    with pytest.raises(RuntimeError, match="does not return the batch's summed loss"):
        check_isolation(kinds.make("drops the count").model)


def test_does_not_pass_a_model_whose_outputs_say_nothing():
    model = make_model()
    torch.nn.init.constant_(model.lm_head.weight, float("nan"))
    with pytest.raises(RuntimeError, match="constant or not finite"):
        check_isolation(model)


def test_leaves_no_trace():
    model = make_model("gpt2", resid_pdrop=0.5).train()
    model.transformer.h[0].eval()
    modes, random_state = [module.training for module in model.modules()], torch.get_rng_state()
    check_isolation(model)
    assert [module.training for module in model.modules()] == modes
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(parameter.grad is None for parameter in model.parameters())
