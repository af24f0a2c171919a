"""Training with an offloaded state gives the weights that training in memory gives."""

import copy
import io
import signal
from functools import partial

import accelerate
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import lockstep
import offloading
from forked import fork
from offloaded_training import (
    assert_same_update,
    bytes_moved,
    in_memory,
    least_budget,
    loop,
    offloaded,
    optimizer_for,
    save_model,
    steps,
    train,
    weights,
)

optim = torch.optim


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), tie_word_embeddings=True)


def compare(plain, ours, run):
    """Run a function on both models, and require the same history and the same update."""
    before, want = weights(plain), run(plain)
    torch.testing.assert_close(run(ours), want, rtol=1e-4, atol=1e-5)
    assert_same_update(weights(ours), weights(plain), before)


@pytest.mark.parametrize("passes", [loop, lockstep.accumulate])
@pytest.mark.parametrize(("over_least", "on_disk"), [(1, True), (2.5, False), (100, True)])
def test_the_same_training_at_any_budget(saved, tmp_path, over_least, on_disk, passes):
    ours = offloaded(saved, over_least, directory=tmp_path if on_disk else None)
    compare(in_memory(saved), ours, lambda m: train(m, optimizer_for(m), steps(4), passes))
    assert (ours.offload_stats.bytes_written > 0) == (over_least < 100)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (optim.SGD, {"lr": 0.1}),
        (optim.SGD, {"lr": 0.1, "momentum": 0.9, "nesterov": True, "foreach": True}),
        (optim.Adam, {"lr": 0.01, "eps": 1e-4, "amsgrad": True}),
        (optim.RMSprop, {"eps": 1e-3, "momentum": 0.5, "centered": True}),
        (optim.Adagrad, {"initial_accumulator_value": 0.1, "lr_decay": 0.1}),
        (optim.Adadelta, {"rho": 0.8}),
        (optim.Adamax, {"eps": 1e-4}),
        (optim.ASGD, {"t0": 1}),
        (optim.NAdam, {"eps": 1e-4}),
        (optim.RAdam, {"lr": 0.1}),
    ],
)
def test_each_element_wise_optimizer(saved, kind, options):
    def run(model):
        return train(model, optimizer_for(model, kind, **options), steps(3, 1))

    compare(in_memory(saved), offloaded(saved, 3), run)


@pytest.mark.parametrize("name", ["Adafactor", "Muon", "LBFGS", "SparseAdam"])
def test_other_optimizers_are_refused(saved, name):
    with pytest.raises(ValueError, match=f"{name} cannot update a weight one part at a time"):
        lockstep.offload_optimizer(getattr(optim, name), offloaded(saved), lr=1e-9)


def test_groups_a_scheduler_frozen_weights_and_an_ordinary_head(saved):
    def groups(model):
        parameters = list(model.parameters())
        vectors = [p for p in parameters if p.dim() == 1]
        return [{"params": [p for p in parameters if p.dim() > 1]}, {"params": vectors, "lr": 0.1}]

    def run(model):
        model.model.layers[1].requires_grad_(False)
        model.model.layers[2].mlp.up_proj.requires_grad_(False)
        optimizer = optimizer_for(model, groups=groups)
        # This schedule also changes the optimizer's betas.
        scheduler = optim.lr_scheduler.OneCycleLR(optimizer, [0.01, 0.05], total_steps=8)
        return train(
            model, optimizer, steps(4), after_step=lambda: (scheduler.step(), model.zero_grad())
        )

    models = in_memory(saved), offloaded(saved)
    for model in models:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    compare(*models, run)


@pytest.mark.parametrize("clearing", ["never", "with zeros", "after the forward pass"])
def test_every_way_of_clearing_gradients(saved, clearing):
    def passes(model, batches):
        loss = model(**batches[0]).loss
        if clearing == "after the forward pass":
            model.zero_grad()
        loss.backward()
        return [loss.detach()]

    def run(model):
        optimizer = optimizer_for(model)

        def clear():
            if clearing == "with zeros":
                optimizer.zero_grad(set_to_none=False)
                optimizer.step()  # With zeros, unlike None, the weights still change.

        return train(model, optimizer, steps(3, 1), passes, after_step=clear)

    compare(in_memory(saved), offloaded(saved), run)


@pytest.mark.parametrize("passes", [loop, lockstep.accumulate])
def test_a_hook_changes_the_whole_gradient_of_a_tied_weight(saved, passes):
    def run(model):
        is_trained = torch.arange(model.config.vocab_size)[:, None] % 2
        model.lm_head.weight.register_hook(lambda gradient: (10 * gradient).tanh() * is_trained)
        return train(model, optimizer_for(model), steps(2), passes)

    compare(in_memory(saved), offloaded(saved), run)


def sync_from_the_state(rank, saved):
    with pytest.raises(ValueError, match="an offloaded model cannot be synced"):
        lockstep.WeightSync(send=offloaded(saved), receive=in_memory(saved)).run()


def test_weight_sync_refuses_to_send_from_the_state(saved):
    assert fork(1, sync_from_the_state, saved) == [None]


def test_evaluation_and_generation_between_steps_see_the_new_weights(saved):
    def run(model):
        optimizer, seen = optimizer_for(model), []
        for step in steps(3):
            train(model, optimizer, [step])
            with torch.inference_mode():
                seen.append(offloading.generate(model, 3))
        return torch.stack(seen)

    compare(in_memory(saved), offloaded(saved), run)


@pytest.mark.parametrize("family", ["mixtral", "gpt2", "mamba"])
def test_other_families_train_and_save_as_transformers_does(tmp_path, family):
    directory = save_model(tmp_path / "model", family)
    original = {path: path.read_bytes() for path in directory.iterdir()}
    models = in_memory(directory).eval(), offloaded(directory).eval()
    compare(*models, lambda m: train(m, optimizer_for(m), steps(2), lockstep.accumulate))
    for model, name in zip(models, ("want", "got"), strict=True):
        model.save_pretrained(tmp_path / name)
    want, got = (load_file(tmp_path / name / "model.safetensors") for name in ("want", "got"))
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4)
    files = ({path.name for path in (tmp_path / name).iterdir()} for name in ("want", "got"))
    assert next(files) == next(files)
    assert weights(in_memory(tmp_path / "got")).equal(weights(models[1]))
    assert {path: path.read_bytes() for path in directory.iterdir()} == original


def test_a_new_head_starts_as_under_from_pretrained(saved):
    kind, models = transformers.AutoModelForSequenceClassification, []
    for load in (kind.from_pretrained, partial(offloaded, model_class=kind)):
        torch.manual_seed(0)
        models.append(load(saved, num_labels=3, pad_token_id=0))
    labelled = [[step[0] | {"labels": torch.tensor([0, 2])}] for step in steps(2, 1)]
    compare(*models, lambda model: train(model, optimizer_for(model), labelled))


def test_any_module_can_be_trained(tmp_path):
    path = offloading.save(tmp_path / "model.safetensors")
    ours = lockstep.offload(offloading.on_meta(), path, budget="3MB", train=True)
    orders = [[offloading.ALL, (3, 1)], [(0, 0, 7), (2,)], [offloading.ALL]]  # Some go unused.

    def passes(model, batches):
        return lockstep.accumulate(model, batches, lambda m, order: m(order).square().mean())

    def run(model):
        return train(model.requires_grad_(), optimizer_for(model), orders, passes)

    compare(offloading.in_memory(path), ours, run)


def test_bfloat16_computes_with_float32_master_weights(saved):
    """The updates are too small for bfloat16, so they would be lost without master weights."""
    masters, rounded = in_memory(saved), in_memory(saved, dtype=torch.bfloat16)
    ours = offloaded(saved, dtype=torch.bfloat16)
    optimizers = [optimizer_for(model, optim.SGD, lr=1e-3) for model in (masters, ours)]
    first = weights(rounded)
    for (batch,) in steps(6, 1):
        rounded.load_state_dict(masters.state_dict())
        for model in (rounded, ours):
            model(**batch).loss.backward()
        for master, parameter in zip(masters.parameters(), rounded.parameters(), strict=True):
            master.grad, parameter.grad = parameter.grad.float(), None
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    got, want = weights(ours), weights(masters).bfloat16()
    assert (got != want).sum() <= (want != first).sum() / 100


@pytest.mark.parametrize("checkpointing", [None, "plain", "reentrant"])
def test_offloaded_activations_under_checkpointing(saved, tmp_path, checkpointing):
    def run(model):
        if checkpointing:
            model.activation_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
        optimizer = optimizer_for(model)
        ways = (lockstep.accumulate, lockstep.accumulate, loop)
        return torch.cat([train(model, optimizer, steps(1, 3), way) for way in ways])

    ours, kept = (
        offloaded(saved, directory=tmp_path, offload_activations=a) for a in (True, False)
    )
    compare(in_memory(saved), ours, run)
    run(kept)
    assert ours.offload_stats.bytes_written > kept.offload_stats.bytes_written


def test_recomputation_repeats_the_dropout_of_each_batch(tmp_path):
    directory, results = save_model(tmp_path, attention_dropout=0.5), []
    for checkpointing in (False, True):
        model = offloaded(directory)
        if checkpointing:
            model.activation_checkpointing_enable()
        torch.manual_seed(0)
        batch, optimizer = steps(1, 1)[0][0], optimizer_for(model)
        losses = [
            *lockstep.accumulate(model, [batch] * 2),
            *lockstep.accumulate(model, [batch] * 2),
        ]
        assert len({loss.item() for loss in losses}) == 4
        optimizer.step()
        results.append(weights(model))
    assert_same_update(*results, weights(in_memory(directory)))


def test_batches_without_dropout_leave_the_random_numbers_alone(saved):
    model, before = offloaded(saved), torch.get_rng_state()
    lockstep.accumulate(model, steps(1)[0])
    assert torch.get_rng_state().equal(before)


def test_a_step_moves_as_many_bytes_with_eight_batches_as_with_two(tmp_path):
    directory, moved = save_model(tmp_path, hidden_size=128, intermediate_size=512), []
    for batches in (1, 2, 8):
        model = offloaded(directory)
        model.activation_checkpointing_enable()
        optimizer = optimizer_for(model)
        train(model, optimizer, steps(3, batches), lockstep.accumulate)
        before, unplanned = bytes_moved(model), model.offload_stats.unplanned_steps
        train(model, optimizer, steps(1, batches), lockstep.accumulate)
        moved.append((bytes_moved(model) - before) / model.num_parameters())
        assert (model.offload_stats.plans, model.offload_stats.unplanned_steps) == (1, unplanned)
    assert 20 < moved[0] < 40
    assert 20 < moved[1] == moved[2] < 40


def test_adapters_and_packing_work_on_top(saved):
    def run(model):
        torch.manual_seed(1)
        peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["q_proj"]), model)
        model.model.layers[0].requires_grad_()
        return train(
            lockstep.pack_model(model), optimizer_for(model), steps(3), lockstep.accumulate
        )

    models = in_memory(saved), offloaded(saved)
    want, got = map(run, models)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)


def test_a_loop_under_accelerate(saved):
    def run(model):
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
        model, optimizer = accelerator.prepare(model, optimizer_for(model))
        for batch in steps(1, 4)[0]:
            with accelerator.accumulate(model):
                accelerator.backward(loss := model(**batch).loss)
                optimizer.step()
                optimizer.zero_grad()
        return loss

    compare(in_memory(saved), offloaded(saved), run)


def test_a_copy_is_an_ordinary_model_with_the_latest_weights(saved):
    model = offloaded(saved)
    train(model, optimizer_for(model), steps(1))
    twin, batch = copy.deepcopy(model), steps(1)[0][0]
    assert twin(**batch).loss == model(**batch).loss


def test_ctrl_c_during_an_update_leaves_the_update_whole(saved):
    class Interrupted(optim.SGD):
        countdown = -1

        def step(self):
            Interrupted.countdown -= 1
            if Interrupted.countdown == 0:
                signal.raise_signal(signal.SIGINT)
            super().step()

    models = in_memory(saved), offloaded(saved)
    before = weights(models[0])
    for model in models:
        train(model, optimizer_for(model, Interrupted, lr=0.1), steps(1))
    Interrupted.countdown = 8
    with pytest.raises(KeyboardInterrupt):
        models[1](**steps(1)[0][0])
    assert_same_update(weights(models[1]), weights(models[0]), before)


def test_what_cannot_work_names_the_alternative(saved):
    model = offloaded(saved)
    optimizer, parameter = optimizer_for(model), model.lm_head.weight
    assert parameter.grad is None
    loop(model, steps(1)[0])
    for action, hint in [
        (lambda: torch.nn.utils.clip_grad_norm_(model.parameters(), 1), "give it max_grad_norm"),
        (lambda: torch.nn.utils.clip_grad_value_(model.parameters(), 1), "give it max_grad_norm"),
        (lambda: parameter.grad.data.div_(2), "scale the loss"),
        (lambda: setattr(parameter, "grad", torch.ones(parameter.shape)), "scale the loss"),
        (optim.AdamW(model.parameters()).step, "offload_optimizer"),
        (optim.SGD(model.parameters(), foreach=True).step, "offload_optimizer"),
        (lambda: parameter.data.mul_(2), "only offload_optimizer can change it"),
        (parameter.data_ptr, "save with model.save_pretrained"),
        (lambda: torch.save(optimizer.state_dict(), io.BytesIO()), "save_checkpoint"),
        (lambda: optimizer.load_state_dict({"state": {}, "param_groups": []}), "load_checkpoint"),
    ]:
        with pytest.raises(RuntimeError, match=hint):
            action()
    with pytest.raises(ValueError, match="read the weights one at a time"):
        torch.cat([p.flatten() for p in model.parameters()])
    loss = model(**steps(1)[0][0]).loss
    optimizer.step()
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()  # The graph is of the weights before the step.


def test_bad_arguments(saved, tmp_path):
    with pytest.raises(TypeError, match="directory applies only to a model that is trained"):
        lockstep.offload_pretrained(saved, budget="1MB", directory=tmp_path)
    with pytest.raises(ValueError, match=r"cannot hold \S+ while it is trained"):
        lockstep.offload_pretrained(saved, budget=least_budget(saved) - 1, train=True)
    with pytest.raises(ValueError, match="train=True"):
        lockstep.offload_optimizer(optim.SGD, lockstep.offload_pretrained(saved, budget="1MB"))
    with pytest.raises(TypeError, match="must be a class of optimizers"):
        lockstep.offload_optimizer(offloaded(saved), optim.SGD)
    with pytest.raises(ValueError, match="max_grad_norm is 0"):
        lockstep.offload_optimizer(optim.SGD, offloaded(saved), max_grad_norm=0)
