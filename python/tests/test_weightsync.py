"""What WeightSync makes of state dicts, in one process that both sends and receives."""

import copy
import gc
import json
import subprocess
import weakref

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils._python_dispatch import TorchDispatchMode

from lockstep import WeightSync, layouts
from lockstep._planner.binary import find_binary
from lockstep._weightsync.layout import Entry, Layout
from lockstep._weightsync.messages import divide
from lockstep._weightsync.program import Part
from lockstep._weightsync.session import Options, Session
from lockstep._weightsync.transport.group import SingleProcess
from lockstep._weightsync.views import LocalWeight, LocalWeights, WeightView
from support import make_model


def pair():
    return nn.Linear(3, 2), nn.Linear(3, 2)


def slices(model):
    return {name: layouts.shard(p, dim=0, rank=0, ranks=1) for name, p in model.named_parameters()}


def frozen_heap(model):
    gc.freeze()
    return model.state_dict()


def test_modules_and_functions_are_read_on_every_run():
    trainer, engine = pair()
    sync = WeightSync(send=lambda: copy.deepcopy(trainer.state_dict()), receive=engine)
    for model in (trainer, engine):
        model.weight.data = torch.randn(2, 3)  # as offloading does
        sync.run()
        assert torch.equal(engine.weight, trainer.weight)


@pytest.mark.parametrize("argument", ["send", "receive"])
def test_a_stale_state_dict_is_an_error(argument):
    models = dict(zip(["send", "receive"], pair(), strict=True))
    sync = WeightSync(**{key: model.state_dict() for key, model in models.items()})
    sync.run()
    models[argument].bias.data = models[argument].bias.data.clone()
    with pytest.raises(RuntimeError, match=f"{argument}= is stale: its model has replaced bias"):
        sync.run()


@pytest.mark.parametrize("form", [lambda model: model.state_dict(), slices, frozen_heap])
@pytest.mark.parametrize("argument", ["send", "receive"])
def test_it_is_stale_even_if_another_dict_keeps_its_memory(argument, form):
    models = dict(zip(["send", "receive"], pair(), strict=True))
    syncs = [WeightSync(**{key: form(model) for key, model in models.items()}) for _ in range(2)]
    gc.unfreeze()
    models[argument].double()
    for sync in syncs:
        with pytest.raises(RuntimeError, match=f"{argument}= is stale"):
            sync.run()


def test_a_receiver_that_hands_out_copies_is_refused():
    trainer, engine = pair()
    with pytest.raises(ValueError, match="weight in receive= is a copy"):
        WeightSync(send=trainer, receive=lambda: copy.deepcopy(engine.state_dict()))
    engine.register_state_dict_post_hook(lambda _, state, *rest: state.update(bias=engine.bias + 0))
    with pytest.raises(ValueError, match="bias in receive= is a copy"):
        WeightSync(send=trainer, receive=engine)


def test_no_hint_renames_a_weight_whose_order_may_differ():
    send, receive = ({f"experts.{name}": torch.ones(2)} for name in ("gate_up_proj", "w13_weight"))
    with pytest.raises(ValueError, match=r"no rank sends experts\.w13_weight") as caught:
        WeightSync(send=send, receive=receive)
    assert "rename" not in str(caught.value)


def test_a_dict_that_is_brought_up_to_date_is_not_stale():
    trainer, engine = pair()
    state = trainer.state_dict()
    sync = WeightSync(send=state, receive=engine)
    trainer.weight.data = torch.randn(2, 3)
    state.update(trainer.state_dict())
    sync.run()
    assert torch.equal(engine.weight, trainer.weight)
    del trainer
    with pytest.raises(RuntimeError, match="send= is stale"):
        sync.run()


@pytest.mark.filterwarnings("error")
def test_a_copy_that_never_changes_gets_a_warning():
    trainer, engine = pair()
    weights = copy.deepcopy(trainer.state_dict())
    sync = WeightSync(send=weights, receive=engine)
    sync.run()
    weights["bias"] += 1
    sync.run()
    with pytest.warns(UserWarning, match="the same weights are sent again") as caught:
        sync.run()
    assert caught[0].filename == __file__


def test_no_weights_are_kept_between_runs():
    trainer, engine = pair()
    gc.disable()
    try:
        sync = WeightSync(send=trainer, receive=engine)
        sync.run(verify=True)
        storage, executor = (
            weakref.ref(trainer.weight.untyped_storage()),
            weakref.ref(sync._sync.session._executor),
        )
        trainer.weight.data = torch.empty(0)
        assert storage() is None
        del sync
        assert executor() is None
    finally:
        gc.enable()


def test_ignored_names_and_the_prefix_of_compile_are_left_out():
    trainer, engine = pair()
    send = {f"_orig_mod.{name}": tensor for name, tensor in trainer.state_dict().items()}
    send |= {"v_head.weight": torch.ones(1), "_extra_state": {"step": 3}}
    WeightSync(send=send, receive=engine, ignore=["v_head.*"]).run()
    assert torch.equal(engine.weight, trainer.weight)


@pytest.mark.parametrize(
    ("sent", "received"), [("ab", "b"), ("a", "ab"), ("b", "ab"), ("ab", "ab")]
)
def test_any_name_of_a_tied_weight_will_do(sent, received):
    ones, target = torch.ones(4), torch.zeros(4)
    sync = WeightSync(send=dict.fromkeys(sent, ones), receive=dict.fromkeys(received, target))
    sync.run()
    assert target.all()
    assert sync.summary["bytes"] == 16


def test_checksums_see_receivers_that_share_memory():
    target = torch.zeros(3)
    send, receive = {"a": torch.ones(2), "b": torch.ones(2) * 2}, {"a": target[:2], "b": target[1:]}
    with pytest.raises(RuntimeError, match="a on rank 0 differs"):
        WeightSync(send=send, receive=receive, verify=True).run()


def test_tensors_without_plain_memory_are_refused():
    freed = torch.ones(4)
    freed.untyped_storage().resize_(0)
    for value, cause in [
        (freed, "no memory"),
        (torch.ones(4).to_sparse(), "not a plain"),
        (3, "not 3"),
    ]:
        with pytest.raises(ValueError, match=f"a: .*{cause}"):
            WeightSync(send={"a": value}, receive={"a": torch.zeros(4)})


def test_the_names_that_activation_checkpointing_adds_are_left_out():
    trainer, engine = (nn.Sequential(model) for model in pair())
    trainer[0] = checkpoint_wrapper(trainer[0])
    WeightSync(send=dict(trainer.named_parameters()), receive=engine).run()
    assert torch.equal(engine[0].weight, trainer[0].weight)


def test_an_expanded_tensor_can_be_sent_but_not_received():
    expanded, whole = {"a": torch.ones(1).expand(4)}, {"a": torch.zeros(4)}
    WeightSync(send=expanded, receive=whole).run()
    assert whole["a"].all()
    with pytest.raises(ValueError, match="a: it is expanded"):
        WeightSync(send=whole, receive=expanded)


def test_first_mistakes_are_named():
    with pytest.raises(ValueError, match="call init_process_group first"):
        WeightSync(send=nn.Linear(1, 1))
    with pytest.raises(ValueError, match="timeout is None, but must be a positive number"):
        WeightSync(timeout=None)


def test_slices_may_be_any_views_of_parameters():
    fused, stacked = nn.Parameter(torch.zeros(4, 3)), nn.Parameter(torch.zeros(1, 2, 3))
    gate, up = fused.chunk(2)
    receive = {
        "gate": layouts.shard(gate, dim=0, rank=1, ranks=2),
        "up": layouts.Slice(up, shape=(4, 3), start=(2, 0)),
        "experts": layouts.Slice(stacked.mT, shape=(5, 3, 2), start=(4, 0, 0)),
    }
    send = {name: nn.Parameter(torch.randn(*piece.shape)) for name, piece in receive.items()}
    sync = WeightSync(send=send, receive=receive, verify=True)
    for _ in range(2):
        send["up"].detach().normal_()
        sync.run()
        assert torch.equal(fused, torch.cat([send["gate"][2:], send["up"][2:]]))
        assert torch.equal(stacked[0], send["experts"][4].T)


def test_vllms_layout_is_never_guessed_from_names():
    with pytest.raises(ValueError, match="only a model built by vLLM can place weights"):
        layouts.vllm(make_model().state_dict())


@pytest.mark.parametrize(
    ("value", "sent", "received", "cause"),
    [
        (torch.nan, torch.float32, torch.float32, "b has NaN"),
        (torch.nan, torch.float8_e4m3fn, torch.float8_e4m3fn, "b has NaN"),
        (-70000, torch.float32, torch.float16, "b has the value -70000, which overflows"),
        (1e5, torch.bfloat16, torch.float16, "which overflows the receivers' torch.float16"),
        (3.4e38, torch.float32, torch.bfloat16, "which overflows"),
    ],
)
def test_values_that_would_spoil_a_receiver_are_not_sent(value, sent, received, cause):
    send = {"a": torch.ones(3).to(sent), "b": torch.tensor([1, value, -torch.inf]).to(sent)}
    receive = {name: torch.zeros(3, dtype=received) for name in send}
    with pytest.raises(RuntimeError, match=cause):
        WeightSync(send=send, receive=receive).run()
    assert not receive["a"].float().any()


def test_infinities_and_values_that_round_to_the_largest_are_sent():
    send, target = torch.tensor([-torch.inf, 65510]), torch.zeros(2, dtype=torch.float16)
    WeightSync(send={"mask": send}, receive={"mask": target}).run()
    assert target.tolist() == [-torch.inf, 65504]


def test_a_weight_is_cast_on_its_own_device_before_it_is_copied_to_the_host():
    copies = []

    class Copies(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is not torch.ops.aten.copy_.default:
                return func(*args, **(kwargs or {}))
            copies.append((args[1].device.type, args[1].dtype))
            return args[0]

    weight = LocalWeight((4,), torch.float32, [WeightView(torch.empty(4, device="meta"), (0,))])
    part = Part("a", torch.bfloat16, weight.views[0].box)
    (message,) = divide([part], torch.empty(8, dtype=torch.uint8))
    with Copies():
        message.pack(LocalWeights({"a": weight}))
    assert copies == [("meta", torch.bfloat16)]


def test_a_mismatch_says_which_ranks_are_a_servers():
    sent, received = (Layout({"a": Entry((n,), torch.float32).whole()}) for n in (2, 3))
    with pytest.raises(ValueError, match=r"(?s)but rank 0 receives.*\nwhere URL has rank 0$"):
        Session(SingleProcess(), sent, received, Options(100, None), "URL has rank 0")


def test_slices_must_fit():
    with pytest.raises(ValueError, match=r"size \(3,\) that starts at \(2,\) does not fit"):
        layouts.Slice(torch.ones(3), shape=[4], start=[2])
    with pytest.raises(ValueError, match="2 shards of 3 cannot hold a length of 7"):
        layouts.shard(torch.ones(3), dim=0, rank=0, ranks=2, length=7)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("mistral", {"tie_word_embeddings": True}),
        ("qwen2", {}),
        ("qwen3", {"attention_bias": True}),
        ("mixtral", {"num_local_experts": 3}),
        ("qwen3_moe", {"num_experts": 3, "moe_intermediate_size": 8, "mlp_only_layers": [0]}),
    ],
)
def test_a_config_alone_gives_the_tensors_that_transformers_saves(tmp_path, family, settings):
    make_model(family, num_attention_heads=4, **settings).save_pretrained(
        tmp_path / "model", max_shard_size="30KB"
    )

    def plan(path):
        meshes = ["--from", "fsdp=3", "--to", "tp=4,pp=2"]
        command = [find_binary(), "reshard", path, *meshes, "-o", "plan"]
        assert not subprocess.run(command, cwd=tmp_path, check=True, capture_output=True).stderr
        planned = json.loads((tmp_path / "plan").read_text())
        return sorted(planned["tensors"], key=str), planned["summary"]["min_busiest_bytes"]

    assert plan("model/config.json") == plan("model")


def test_one_file_of_several_gets_a_warning(tmp_path):
    save_file({"w": torch.ones(2)}, path := tmp_path / "model-00001-of-00002.safetensors")
    command = [find_binary(), "reshard", path, "--from", "fsdp=2", "--to", "tp=1"]
    warning = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    assert "has only some of the model's weights" in warning
