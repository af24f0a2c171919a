"""Lazy logits give what ordinary logits would give, whatever a program does with them."""

import copy
import io

import pytest
import torch
from torch.nn.functional import cross_entropy

from heads import (
    TILE,
    TOKENS,
    Watch,
    assert_close,
    gradient_of,
    make_batch,
    packed_and_plain,
    small_tiles,  # noqa: F401
)


def shifted_loss(logits, labels, **options):
    logits = logits[..., :-1, :].contiguous().float()
    return cross_entropy(logits.view(-1, logits.size(-1)), labels[:, 1:].reshape(-1), **options)


def masked_loss(logits, labels):
    is_label = labels[:, 1:] != -100
    return cross_entropy(logits[:, :-1][is_label] / 2, labels[:, 1:][is_label], reduction="sum")


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        return values.view_as(values)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class DoubleStraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        return values * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def with_hook(logits, labels):
    view = logits[:, :-1]
    view.register_hook(lambda gradient: gradient.clamp(min=-1e-3))
    return cross_entropy(view.flatten(0, 1), labels[:, 1:].flatten())


def changed_in_place(logits, labels):
    view, earlier = logits[:, :-1], logits * 2
    logits.div_(3)
    view[..., :5] = -9
    return view.sin().mean() + shifted_loss(earlier, labels) + Reverse.apply(logits).cos().sum()


def read_without_gradient_first(logits, labels):
    with torch.inference_mode():
        best = logits.argmax(-1)
    return shifted_loss(logits, best.clone())


def through_a_leaf(logits, labels):
    leaf = logits.detach()
    leaf.requires_grad = True
    shifted_loss(leaf, labels).backward()
    return (logits * leaf.grad).sum()


TILED_LOSSES = {
    "in chunks": lambda logits, labels: sum(
        map(masked_loss, logits.chunk(3, 1), labels.split(20, 1))
    ),
    "by sample": lambda *both: sum(
        masked_loss(a[None], b[None]) ** 2 for a, b in zip(*both, strict=True)
    ),
    "shifted": shifted_loss,
    "masked": masked_loss,
    "by token": lambda *both: shifted_loss(*both, reduction="none").sqrt().nan_to_num().sum(),
    "by class": lambda logits, labels: cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:]),
}
OTHER_LOSSES = {
    "smoothed": lambda *both: shifted_loss(*both, label_smoothing=0.1),
    "two and more": lambda *both: shifted_loss(*both) + masked_loss(*both) + both[0].sin().sum(),
    "more and two": lambda *both: both[0].sin().sum() + shifted_loss(*both) + masked_loss(*both),
    "both": lambda logits, labels: shifted_loss(logits, labels) + logits.logsumexp(-1).mean(),
    "reversed": lambda logits, labels: shifted_loss(Reverse.apply(logits), labels),
    "straight": lambda logits, labels: shifted_loss(DoubleStraightThrough.apply(logits), labels),
    "detached": lambda logits, labels: shifted_loss(logits + logits.detach(), labels),
    "one column": lambda logits, labels: logits[..., 3].sum() + logits[0, :, [1, 2]].sum(),
    "hook": with_hook,
    "split": lambda logits, _: (
        logits.split([9, 202], dim=-1)[1].sin().sum() + logits.unbind(2)[3].sum()
    ),
    "leaf": through_a_leaf,
    "in place": changed_in_place,
    "read first": read_without_gradient_first,
}


def test_an_autograd_function_that_would_miss_a_change_is_refused():
    batch, found = make_batch(), []
    for model in packed_and_plain():
        logits = model(**batch).logits
        logits[..., 0].zero_()
        with torch.no_grad():
            logits.argmax(-1)
        if not found:
            with pytest.raises(RuntimeError, match=r"miss that change\nhint: .*as_subclass"):
                Reverse.apply(logits)
        Reverse.apply(logits.as_subclass(torch.Tensor)).exp().mean().backward()
        found.append(model.lm_head.weight.grad)
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("name", TILED_LOSSES | OTHER_LOSSES)
def test_a_loss_of_the_users_own(name):
    (model, plain), batch = packed_and_plain(), make_batch()
    loss = (TILED_LOSSES | OTHER_LOSSES)[name]
    with Watch() as watch:
        got = loss(model(batch["input_ids"]).logits, batch["labels"])
        gradient = gradient_of(model, got)
    assert name in OTHER_LOSSES or watch.most_tokens <= TILE
    assert_close(got, want := loss(plain(batch["input_ids"]).logits, batch["labels"]))
    assert_close(gradient, gradient_of(plain, want))


def saved_and_loaded(logits):
    torch.save(logits, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "read",
    [
        lambda logits: logits,
        lambda logits: logits.data,
        lambda logits: torch.from_numpy(logits.detach().numpy()),
        lambda logits: torch.tensor(logits.tolist()),
        lambda logits: torch.stack(list(logits)),
        lambda logits: copy.deepcopy(logits.detach()),
        lambda logits: logits.as_subclass(torch.Tensor),
        saved_and_loaded,
    ],
)
def test_logits_are_those_from_before_the_optimizers_step(read):
    (model, plain), batch = packed_and_plain("tied"), make_batch()
    loss, logits = model(**batch, use_cache=False, return_dict=False)
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    assert_close(read(logits), plain(**batch).logits)


def test_logits_from_inference_mode_can_be_read_inside_it_and_outside():
    (model, plain), batch = packed_and_plain(), make_batch()
    with torch.inference_mode():
        first, second = model(**batch).logits, model(**batch).logits
        assert_close(first.mul_(2), 2 * plain(**batch).logits)
    assert_close(second[:, 1:], plain(**batch).logits[:, 1:])


def test_the_gradient_of_the_logits_can_be_read_and_differentiated():
    batch, results = make_batch(), []
    for model in packed_and_plain():
        output, weight = model(**batch), model.model.norm.weight
        of_logits, of_weight = torch.autograd.grad(
            output.loss, [output.logits, weight], create_graph=True
        )
        (second,) = torch.autograd.grad(of_weight.square().sum(), weight, retain_graph=True)
        output.logits.retain_grad()
        output.loss.backward(retain_graph=True)
        output.loss.backward()
        results.append([of_logits, second, output.logits.grad, model.lm_head.weight.grad])
    for got, want in zip(*results, strict=True):
        assert_close(got, want)


@pytest.mark.parametrize(("loss", "products"), [("shifted", 4), ("smoothed", 3)])
def test_an_ignored_loss_soon_stops_costing_matrix_products(loss, products):
    (model, _), batch = packed_and_plain("plain"), make_batch()
    for _ in range(5):
        with Watch() as watch:
            (TILED_LOSSES | OTHER_LOSSES)[loss](model(**batch).logits, batch["labels"]).backward()
    assert watch.multiplied <= products * TOKENS


def test_a_compiled_model_and_a_compiled_loss():
    (model, plain), batch = packed_and_plain(), make_batch()

    def loss(model):
        output = model(**batch)
        return output.loss + output.logits.logsumexp(-1).mean()

    want = gradient_of(plain, loss(plain))
    assert_close(gradient_of(model, loss(torch.compile(model, backend="aot_eager"))), want)
    assert_close(gradient_of(model, torch.compile(loss, backend="aot_eager")(model)), want)
