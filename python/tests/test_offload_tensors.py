"""What can and cannot be done with an offloaded weight."""

import copy
import io
from contextlib import nullcontext

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import lockstep
from offloading import (
    BUDGET,
    Blocks,
    X,
    in_memory,
    on_meta,
    planned,
    save,
)


@pytest.fixture
def file(tmp_path):
    return save(tmp_path / "model.safetensors")


@pytest.fixture
def model(file):
    return in_memory(file)


@pytest.fixture
def offloaded(file):
    return planned(file)


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
@pytest.mark.parametrize(
    "use",
    [
        lambda w: w.T[3:, ::2].unsqueeze(0),
        lambda w: w.data.chunk(3)[1],
        lambda w: w.T.reshape(-1),
        lambda w: w.as_strided((4, 4), (7, 2), 5),
        lambda w: w.view(torch.int32),
        lambda w: w.unsafe_split(100)[1],
        lambda w: w.half().T,
        lambda w: w.double().add_(1),
        lambda w: X.type_as(w),
        lambda w: torch.cat([w, w]),
        lambda w: torch.max(w, 0).values,
        lambda w: torch.tensor(w[0].tolist()),
        lambda w: torch.tensor(w.numpy()),
    ],
)
def test_what_is_made_from_a_weight_outlasts_its_slot(file, model, use, mode):
    offloaded = lockstep.offload(on_meta(), file, budget=600_000)
    with mode():
        made = use(offloaded.blocks[0][0].weight)
        offloaded.blocks[2](X)
        assert torch.equal(made, use(model.blocks[0][0].weight.clone()))


def test_two_offloaded_models_meet_in_one_operator(offloaded, file):
    other = lockstep.offload(on_meta(), file, budget=BUDGET)
    assert all(map(torch.equal, offloaded.parameters(), other.parameters()))


def test_copies_are_ordinary_tensors(offloaded, model):
    saved = io.BytesIO()
    torch.save(offloaded.state_dict(), saved)
    saved.seek(0)
    torch.testing.assert_close(torch.load(saved), model.state_dict(), rtol=0, atol=0)

    with pytest.raises(ValueError, match="read-only"):
        offloaded.blocks[0][0].weight.numpy()[:] = 0

    block = copy.deepcopy(offloaded.blocks[1]).requires_grad_()
    block(X).sum().backward()
    assert type(block[0].weight) is nn.Parameter
    assert block[0].weight.grad.any()


def test_what_changes_nothing_is_allowed(offloaded, model):
    offloaded.to("cpu:0").load_state_dict(model.state_dict())
    assert all(repr(weight).startswith("OffloadedTensor(") for weight in offloaded.parameters())
    assert torch.equal(offloaded(), model())


@pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")
@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda m: m.requires_grad_()().sum().backward(), "cannot be trained"),
        (lambda m: m.blocks[0][0].weight.add_(1), "cannot be changed"),
        (lambda m: m.blocks[0][0].weight.data[0].zero_(), "cannot be changed"),
        (lambda m: torch.neg(X[0], out=m.blocks[0][2].bias), "cannot be changed"),
        (lambda m: torch._foreach_zero_(list(m.parameters())), "cannot be changed"),
        (lambda m: m.load_state_dict(Blocks().state_dict()), "cannot be changed"),
        (lambda m: m.half(), "cannot be changed, converted or moved"),
        (lambda m: m.double(), "cannot be changed, converted or moved"),
        (lambda m: save_file(m.state_dict(), "/no/such/directory"), "has no memory to save"),
    ],
)
def test_training_changing_and_saving_are_refused(file, model, misuse, message):
    offloaded = lockstep.offload(on_meta(), file, budget=BUDGET)
    with pytest.raises(RuntimeError, match=rf"blocks\.\S+ is offloaded, so it {message}"):
        misuse(offloaded)
    assert torch.equal(offloaded.to("cpu")(), model())


def test_compiled_code_that_asks_for_a_pointer_is_refused(offloaded):
    weight = offloaded.blocks[0][0].weight
    for tensor in weight, weight.T[1:]:
        with pytest.raises(RuntimeError, match=r"blocks\.0\.0\.weight is offloaded, so it has no"):
            torch.utils.dlpack.to_dlpack(tensor.detach())


def test_a_compiled_model_runs_eagerly(offloaded, model):
    graphs = []
    compiled = torch.compile(offloaded, backend=lambda graph, _: graphs.append(graph) or graph)
    assert torch.equal(compiled(), model())
    assert not graphs


def test_an_operator_that_reaches_for_another_weight_is_refused_and_does_not_hang(offloaded, model):
    first, second, *_ = offloaded.parameters()

    @torch.library.custom_op("test_offload::sum_both", mutates_args=())
    def sum_both(weight: torch.Tensor) -> torch.Tensor:
        return weight.sum() + second.sum()

    with pytest.raises(RuntimeError, match="not among its arguments"):
        sum_both(first)
    assert torch.equal(offloaded(), model())
