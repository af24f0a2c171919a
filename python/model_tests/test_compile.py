"""A compiled model has whole layers, is not compiled again, and has the uncompiled gradient."""

import copy
import gc
import os
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import kinds
import lockstep
import zoo
from calls import labelled, padded
from forked import fork
from graphs import Graphs, fresh_compiler, gradient_of, layers_of, varied_batches, varied_rows
from lockstep._model.attention import layer as attention_layer

# The first batch is compiled for its own shapes, and the second for any shapes.
WARM_UP, BATCHES = 2, 4


@pytest.fixture(autouse=True)
def compiler():
    with fresh_compiler():
        yield


@pytest.fixture
def attention_calls(monkeypatch):
    """Return a list that gets a weak reference to the bounds of each attention that is run."""
    calls, choose = [], attention_layer.choose_kernel

    def counting(call):
        calls.append(weakref.ref(call.query_bounds))
        return choose(call)

    monkeypatch.setattr(attention_layer, "choose_kernel", counting)
    return calls


def own_loss(model, batch):
    return model(**batch).loss


def scored(model, batch):
    return lockstep.log_probs(model, batch).sum() / 100


def checkpointed(model):
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


def compile_whole(model, graphs, **options):
    return torch.compile(model, backend=graphs, **options)


def compile_in_place(model, graphs):
    model.compile(backend=graphs)
    return model


def compile_layers(model, graphs):
    for layer in layers_of(model):
        layer.compile(backend=graphs, fullgraph=True)
    return model


def compare(compiled, plain, batches, graphs, loss=own_loss, tolerance=1e-4, warm_up=WARM_UP):
    """Compare the gradients, and return how many layers each graph of the last batch held."""
    for number, batch in enumerate(batches):
        built = len(graphs.built)
        graphs.run.clear()
        torch.manual_seed(number)
        got = gradient_of(compiled, loss(compiled, batch))
        torch.manual_seed(number)
        want = gradient_of(plain, loss(plain, batch))
        assert (got - want).norm() < tolerance * want.norm()
        assert number < warm_up or len(graphs.built) == built, number
    return graphs.run


def run(model, compile=compile_whole, backend="aot_eager", shared=True, count=BATCHES, **options):
    batches = list(varied_batches(model.train(), count, shared))
    plain, graphs = copy.deepcopy(model), Graphs(backend)
    return compare(compile(model, graphs), plain, batches, graphs, **options)


def test_the_loader():
    model, graphs = kinds.make("llama").model.train(), Graphs("eager")
    plain, compiled = copy.deepcopy(model), torch.compile(model, backend=graphs)
    rows = [row for number in range(8) for row in varied_rows(number, shared=False)]
    loader = lockstep.PackedLoader(rows, 100, model=[compiled, plain])
    assert compare(compiled, plain, loader, graphs) == [2]


def test_batches_with_and_without_shared_prefixes_have_one_graph_of_the_layers():
    model, graphs = kinds.make("llama").model.train(), Graphs("eager")
    batches = [*varied_batches(model, 2), *varied_batches(model, 2, shared=False)]
    plain, compiled = copy.deepcopy(model), compile_whole(model, graphs)
    for loss in (own_loss, scored):
        compare(compiled, plain, batches, graphs, loss, warm_up=4)
    assert [layers for layers in graphs.built if layers] == [2]


@pytest.mark.parametrize("kind", ["sliding window", "sinks", "token types"])
def test_kinds_of_attention(kind):
    if kinds.VERSION_4 and kind in ("sinks", "token types"):
        pytest.skip("the model itself breaks the graph, or is padded")
    assert run(kinds.make(kind).model, backend="eager", count=3) == [2]


def test_layers_that_share_keys():
    sizes = {"vocab_size_per_layer_input": 200, "hidden_size_per_layer_input": 8}
    layers = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "global_head_dim": 8}
    types = {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 6}
    assert run(kinds.tiny("gemma4_text", **sizes, **layers, **types), backend="eager") == [4]


def hybrid(family):
    if family == "qwen3_5_text":
        heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
        sizes = {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
        types = ["linear_attention", "full_attention"]
        return kinds.tiny(family, layer_types=types, **heads, **sizes)
    return kinds.make("hybrid").model


def test_recurrent_layers_that_were_compiled_for_plain_calls_first():
    model, graphs = hybrid("lfm2").train(), Graphs("eager")
    plain, compiled = copy.deepcopy(model), compile_layers(model, graphs)
    for length in (9, 14):
        compiled(torch.ones(1, length, dtype=torch.long), use_cache=False)
    batches = list(varied_batches([compiled, plain], BATCHES))
    assert compare(compiled, plain, batches, graphs, scored) == [1, 1]


@pytest.mark.parametrize(("family", "graphs"), [("mamba", [2]), ("recurrent_gemma", [1])])
def test_other_mixers(family, graphs):
    assert run(zoo.tiny_model(family), backend="eager", warm_up=3) == graphs


def test_a_router_s_loss():
    assert run(kinds.make("router loss").model, backend="eager", count=3) == [2]


@pytest.mark.parametrize(
    ("method", "options"), [("SFT", {"lora": True}), ("DPO", {"max_steps": 3})]
)
def test_trainers(method, options, tmp_path, monkeypatch):
    recipes = pytest.importorskip("recipes")
    case = {"system": 12, "max_steps": 4, **options}
    want = recipes.train(method, True, str(tmp_path / "plain"), **case)
    graphs, compile = Graphs("eager"), torch.compile
    monkeypatch.setattr(torch, "compile", lambda model, **_: compile(model, backend=graphs))
    monkeypatch.setattr(os, "environ", os.environ.copy())  # The arguments set a variable.
    case |= {"torch_compile": True, "torch_compile_backend": "eager"}
    recipes.assert_same([want, recipes.train(method, True, str(tmp_path / "ours"), **case)])
    assert set(graphs.run) == {2}
    assert graphs.built.count(2) <= 2  # One graph has gradients, and one has none.


def test_all_layers_share_one_whole_graph():
    model, graphs = kinds.tiny("llama", num_hidden_layers=12).train(), Graphs("eager")
    plain, compiled = copy.deepcopy(model), compile_layers(model, graphs)
    batches = varied_batches([compiled, plain], BATCHES)
    assert compare(compiled, plain, batches, graphs, scored) == [1] * 12
    assert len(graphs.built) <= 4  # The last layer has hooks.


def test_any_shapes_from_the_first_batch():
    def compile(model, graphs):
        return compile_whole(model, graphs, dynamic=True)

    assert run(kinds.make("soft cap").model, compile, "eager", warm_up=1) == [2]


@pytest.mark.parametrize(
    ("compile", "packs_first"),
    [(compile_whole, False), (compile_in_place, True), (compile_layers, False)],
)
def test_pack_model(compile, packs_first):
    model, graphs = kinds.make("llama").model.train(), Graphs("eager")
    plain = copy.deepcopy(model)
    if packs_first:
        compiled = compile(lockstep.pack_model(model), graphs)
    else:
        compiled = lockstep.pack_model(compile(model, graphs))
    rows = ([row["input_ids"] for row in varied_rows(n, n % 2)] for n in range(5))
    batches = [labelled(padded(each, "left" if n % 3 else "right")) for n, each in enumerate(rows)]
    assert sum(compare(compiled, plain, batches, graphs, warm_up=3)) == 2
    assert compile is compile_layers or graphs.run == [2]


def test_checkpointing_with_dropout():
    """The backend "eager" is left out, because it restores no random state in any checkpoint."""
    model = checkpointed(kinds.tiny("qwen2", attention_dropout=0.3))
    assert run(model, count=2, loss=scored) == [2]


def test_inductor_with_a_checkpointed_hybrid(attention_calls):
    model = checkpointed(hybrid("qwen3_5_text")).train()
    batches, graphs = list(varied_batches(model, 3)), Graphs("inductor")
    plain, compiled = copy.deepcopy(model), compile_whole(model, graphs)
    assert compare(compiled, plain, batches, graphs) == [2]
    assert graphs.built.count(2) == 1
    attention_calls.clear()
    own_loss(compiled, batches[0]).backward()
    assert len(attention_calls) == 2  # The checkpoint repeats the attention, and nothing else does.


def test_a_budget_for_activation_memory():
    with torch._functorch.config.patch(activation_memory_budget=0.3):
        assert run(kinds.make("llama").model, compile_layers, "inductor", count=1) == [1, 1]


def test_a_whole_step_that_is_compiled():
    model = hybrid("lfm2").train()
    batches = list(varied_batches(model, 3))
    step = torch.compile(lambda batch: own_loss(model, batch).backward(), backend="eager")
    for batch in batches:
        step(batch)
        got = kinds.gradient(model)
        kinds.assert_same_gradient(got, gradient_of(model, own_loss(model, batch)))


def test_autocast():
    def loss(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return own_loss(model, batch)

    assert run(kinds.make("llama").model, count=3, loss=loss, tolerance=0.02) == [2]


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_the_layout_lives_as_long_as_the_graph(backend, attention_calls):
    model = kinds.make("llama").model.train()
    batches = list(varied_batches(model, 3, shared=False))
    want = gradient_of(model, sum(own_loss(model, batch) for batch in batches))
    compiled = compile_layers(model, Graphs(backend))
    attention_calls.clear()
    with torch._functorch.config.patch(donated_buffer=False):
        loss = sum(own_loss(compiled, batch) for batch in batches)
        loss.backward(retain_graph=True)
    kinds.assert_same_gradient(kinds.gradient(model), want)
    with ThreadPoolExecutor(1) as pool:
        kinds.assert_same_gradient(pool.submit(gradient_of, model, loss).result(), want)
    assert len(attention_calls) == 6  # No backward pass has repeated the attention.
    gc.disable()
    try:
        own_loss(compiled, batches[0])
        with torch.inference_mode():
            own_loss(compiled, batches[0])
        gc.collect()
        assert not any(bounds() for bounds in attention_calls[6:8])
    finally:
        gc.enable()


def test_a_copy_of_a_model_uses_its_own_layers():
    model = kinds.tiny("llama", attn_implementation="eager", attention_dropout=0.5).train()
    (batch,) = varied_batches(model, 1)
    want = gradient_of(model, own_loss(model.eval(), batch))
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    del model
    gc.collect()
    for each in copies:
        got = gradient_of(each, own_loss(compile_layers(each, Graphs("eager")), batch))
        kinds.assert_same_gradient(got, want)


def test_the_head_is_still_tiled():
    model = kinds.tiny("llama", vocab_size=2**15).train()
    batches, graphs = list(varied_batches(model, 3)), Graphs("eager")
    plain, compiled = copy.deepcopy(model), compile_whole(model, graphs)
    for loss in (own_loss, scored):
        assert compare(compiled, plain, batches, graphs, loss) == [2]
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: sizes.append(t.shape) or t, lambda t: t
    ):
        logits = compiled(**batches[-1]).logits
    assert not logits.was_read
    assert logits.shape[-2:] not in [size[-2:] for size in sizes]


def on_a_rank(rank, wrapper, cuts):
    model = kinds.make("hybrid").model.train()
    plain, graphs = copy.deepcopy(model), Graphs("aot_eager" if cuts else "eager")
    if wrapper == "FSDP2":
        mesh = init_device_mesh("cpu", (2,))
        for each in (model, plain):
            for module in (*layers_of(each), each):
                fully_shard(module, mesh=mesh)
        compiled = compile_layers(model, graphs)
    else:
        plain = DistributedDataParallel(plain)
        compiled = compile_whole(DistributedDataParallel(model), graphs)
    steps = [kinds.texts([150 + 9 * n, 20 + n]) if cuts else varied_rows(n) for n in range(1, 5)]
    options = {"context_parallel": True} if cuts else {"share_prefixes": True}
    limit = 128 if cuts else 1024
    batches = [
        batch
        for rows in steps
        for batch in lockstep.pack_step(rows, limit, model=[compiled, plain], **options)
    ]
    return sum(compare(compiled, plain, batches, graphs, warm_up=3))


@pytest.mark.parametrize(("wrapper", "cuts"), [("DDP", False), ("FSDP2", True)])
def test_two_ranks(wrapper, cuts):
    assert fork(2, on_a_rank, wrapper, cuts) == [2, 2]
