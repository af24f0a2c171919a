"""A PEFT model is sent as PEFT's own merge would leave it."""

import copy

import peft
import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from forked import fork
from lockstep import WeightSync
from lockstep._weightsync import views
from support import make_model

MOE = {
    "family": "qwen3_moe",
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 8,
}
CASES = {
    "all linear": ({}, {"target_modules": "all-linear", "use_rslora": True}),
    "transposed": ({"family": "gpt2"}, {"target_modules": ["c_attn"], "fan_in_fan_out": True}),
    "embedding": ({}, {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head"]}),
    "bias": ({"attention_bias": True}, {"target_modules": ["q_proj"], "lora_bias": True}),
    "experts": (MOE, {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    "dora": ({}, {"target_modules": ["q_proj", "down_proj"], "use_dora": True}),
    "transposed dora": (
        {"family": "gpt2"},
        {"target_modules": ["c_fc"], "fan_in_fan_out": True, "use_dora": True},
    ),
}


def adapted(case):
    settings, lora = CASES[case]
    model = peft.get_peft_model(make_model(**settings), peft.LoraConfig(r=3, **lora))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.detach().add_(0.1 * torch.randn_like(parameter))
    return model, make_model(**settings)


def merged(model):
    return copy.deepcopy(model).merge_and_unload().state_dict()


def from_fsdp(rank):
    mesh = DeviceMesh("cpu", [0, 1])
    for case in (case for case in CASES if case != "transposed dora"):
        model, engine = adapted(case)
        want = merged(model)
        ends = {"send": fully_shard(model, mesh=mesh)} if rank < 2 else {"receive": engine}
        WeightSync(**ends, bucket_size=500).run(verify=True)
        if rank == 2:
            torch.testing.assert_close(engine.state_dict(), want, msg=case)


def test_sharded_adapters_are_merged_a_bucket_at_a_time():
    assert fork(3, from_fsdp) == [None] * 3


@pytest.mark.parametrize("case", CASES)
def test_merging_leaves_the_trainer_as_it_was(case, monkeypatch):
    monkeypatch.setattr(views, "_BLOCK_ELEMENTS", 100)
    model, engine = adapted(case)
    before = copy.deepcopy(model.state_dict())
    WeightSync(send=torch.compile(model), receive=engine).run()
    torch.testing.assert_close(engine.state_dict(), merged(model))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_each_run_sends_what_the_model_then_computes_with():
    model, engine = adapted("all linear")
    model.add_adapter(
        "second", peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    )
    sync, tokens = WeightSync(send=model, receive=engine), torch.arange(9)[None]
    tuner = model.base_model
    for change in [
        lambda: tuner.set_adapter(["default", "second"]),
        tuner.merge_adapter,
        tuner.unmerge_adapter,
        tuner.disable_adapter_layers,
    ]:
        change()
        sync.run()
        torch.testing.assert_close(engine(tokens).logits, model(tokens).logits)


def test_a_receiver_with_adapters_gets_them_unmerged():
    (model, _), (engine, _) = adapted("all linear"), adapted("all linear")
    for parameter in engine.parameters():
        parameter.detach().zero_()
    WeightSync(send=model, receive=engine).run()
    torch.testing.assert_close(engine.state_dict(), model.state_dict(), rtol=0, atol=0)


def with_two_adapters(**lora):
    config = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False, **lora)
    model = peft.get_peft_model(make_model(), config)
    model.add_adapter("second", copy.deepcopy(config))
    return model


def between_peft_models(rank):
    tokens = torch.arange(9)[None]
    for form in (lambda m: m, lambda m: m.state_dict(), lambda m: m.state_dict):
        model, engine = with_two_adapters(), with_two_adapters()
        own, argument = [(model, "send"), (engine, "receive")][rank]
        sync, tuner = WeightSync(**{argument: form(own)}), own.base_model
        for changing_rank in (0, 1):
            for cause, change, undo in [
                ("has its adapter merged", "merge_adapter", "unmerge_adapter"),
                ("no adapter in", "disable_adapter_layers", "enable_adapter_layers"),
                ("adapter 'second'", "second", "default"),
            ]:

                def apply(step, tuner=tuner, changes=rank == changing_rank):
                    if changes:
                        getattr(tuner, step, lambda: tuner.set_adapter(step))()

                apply(change)
                if rank == 1:
                    engine.lm_head.weight.detach().zero_()
                for _ in range(2):
                    with pytest.raises(RuntimeError, match=cause):
                        sync.run()
                assert rank == 0 or not engine.lm_head.weight.any()
                apply(undo)
                sync.run(verify=True)
                assert own(tokens).logits.any()


def test_peft_models_that_apply_their_adapters_differently_are_refused_at_each_run():
    assert fork(2, between_peft_models) == [None] * 2


@pytest.mark.parametrize("form", [lambda model: model, peft.get_peft_model_state_dict])
def test_another_scaling_is_refused(form):
    model, engine = with_two_adapters(), with_two_adapters(lora_alpha=32)
    with pytest.raises(RuntimeError, match=r"scaling 4 in send=.*scaling 16 in receive="):
        WeightSync(send=form(model), receive=form(engine)).run()


def test_dicts_may_send_an_adapter_to_one_of_another_name():
    model, engine, tokens = with_two_adapters(), with_two_adapters(), torch.arange(9)[None]
    engine.set_adapter("second")
    received = peft.get_peft_model_state_dict(engine, adapter_name="second")
    WeightSync(send=peft.get_peft_model_state_dict(model), receive=received).run()
    torch.testing.assert_close(engine(tokens).logits, model(tokens).logits)


def test_a_function_that_unmerges_again_must_return_copies():
    model, engine = adapted("all linear")

    def weights(keep):
        model.merge_adapter()
        state = model.get_base_model().state_dict()
        state = {n.replace("base_layer.", ""): keep(t) for n, t in state.items() if "lora" not in n}
        model.unmerge_adapter()
        return state

    with pytest.raises(ValueError, match="the base weights of a PEFT model, without its adapter"):
        WeightSync(send=lambda: weights(torch.detach), receive=engine)
    WeightSync(send=lambda: weights(torch.clone), receive=engine).run()
    torch.testing.assert_close(engine.state_dict(), merged(model))


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[]), "only plain LoRA"),
        (peft.LoraConfig(target_modules=["embed_tokens"], use_dora=True), "DoRA on a linear layer"),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "a learned prompt"),
        (peft.LoraConfig(trainable_token_indices=[1]), "cannot be merged"),
    ],
)
def test_what_cannot_be_merged_is_refused(config, cause):
    with pytest.raises(ValueError, match=cause):
        WeightSync(send=peft.get_peft_model(make_model(), config), receive=make_model())


@pytest.mark.parametrize("engine_ties", [True, False])
@pytest.mark.parametrize("target", ["embed_tokens", "lm_head"])
def test_an_adapter_that_is_tied_like_the_embeddings_is_merged(target, engine_ties):
    config = peft.LoraConfig(r=3, target_modules=[target, "q_proj"], ensure_weight_tying=True)
    model = peft.get_peft_model(make_model(tie_word_embeddings=True), config)
    engine, tokens = make_model(tie_word_embeddings=engine_ties), torch.arange(9)[None]
    sync = WeightSync(send=model, receive=engine)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for _ in range(3):
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        sync.run(verify=True)
        torch.testing.assert_close(engine(tokens).logits, model(tokens).logits)


def test_tied_adapters_that_come_apart_are_refused():
    config = peft.LoraConfig(target_modules=["embed_tokens"], ensure_weight_tying=True)
    model = peft.get_peft_model(make_model(tie_word_embeddings=True), config)
    sync = WeightSync(send=model, receive=make_model(tie_word_embeddings=True))
    factor = model.lm_head.lora_B["default"].weight
    factor.data = factor.data + 1
    with pytest.raises(RuntimeError, match="the tying of weights in send= has come, gone"):
        sync.run()


def test_an_adapter_on_one_of_two_tied_weights_is_refused():
    base, config = make_model(tie_word_embeddings=True), peft.LoraConfig(target_modules=["lm_head"])
    with pytest.warns(UserWarning, match="tie"):
        model = peft.get_peft_model(base, config)
    with pytest.raises(ValueError, match="but separate tensors on the senders"):
        WeightSync(send=model, receive=make_model(tie_word_embeddings=True))
