"""What goes wrong around two servers of a tied Llama. The tests that kill a server come last."""

import contextlib
import gc
import itertools
import os
import signal
import socket
import subprocess
import threading
import time
import urllib.error
from concurrent.futures import ThreadPoolExecutor, wait

import peft
import pytest
import torch
import torch.distributed as dist

import lockstep
from forked import DIED, error_of, fork
from lockstep import WeightSync
from lockstep._weightsync.executor import Executor
from lockstep._weightsync.views import LocalWeights
from lockstep._weightsync.vllm import client
from policies import PROMPT, assert_serves, logprobs_of, make_policy, saved, sharded, train
from serving import KEY, Client, Server
from support import manual_code
from test_weightsync_zero import needs_deepspeed, step, under_zero3

GPU_LIKE = "vllm_torch_cpu.worker.GpuLikeWorker"


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    model = saved(tmp_path_factory.mktemp("llama"), "llama")
    with (
        contextlib.closing(Server(model, f"--worker-cls={GPU_LIKE}")) as first,
        contextlib.closing(Server(model)) as second,
    ):
        yield first.wait(), second.wait()


@pytest.fixture(autouse=True)
def no_earlier_trainer():
    """An earlier test's tracebacks refer to its WeightSync, which holds the servers."""
    gc.collect()


@pytest.fixture
def url(servers):
    return servers[0].url


def sync_to(to, model, **options):
    return WeightSync(send=model, to=to, api_key=KEY, bucket_size="64KiB", **options)


def is_paused(url):
    return Client(url).ask("/is_paused")["is_paused"]


def midway(action):
    """Act once, when this rank has sent some of its buckets."""
    exchange, calls = Executor._exchange, iter(range(10**9))

    def interrupted(*args):
        if next(calls) == 4:
            action()
        exchange(*args)

    Executor._exchange = interrupted


def test_mistakes_are_refused_and_the_server_goes_on(url, monkeypatch):
    good = make_policy("llama", seed=1)
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    WeightSync(send=good, to=f"{url}/v1/").run()

    headed, spoiled = make_policy("llama", seed=2), make_policy("llama", seed=2)
    headed.v_head = torch.nn.Linear(2, 1)
    spoiled.model.norm.weight.detach()[3] = torch.nan
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
    adapted_head = peft.get_peft_model(make_policy("llama", seed=2), config)
    for model, options, cause in [
        (headed, {}, "cannot load v_head.weight"),
        (spoiled, {}, "model.norm.weight has NaN"),
        (
            spoiled,
            {"ignore": "*.1.self_attn.k_proj.*"},
            "all of vLLM's model.layers.1.self_attn.qkv",
        ),
        (make_policy("llama", 2, num_hidden_layers=1), {}, "no rank sends all of vLLM's model.lay"),
        (make_policy("llama", 2, intermediate_size=64), {}, "vLLM cannot load model.layers.0.mlp"),
        (make_policy("llama", 2, intermediate_size=256), {}, "the receivers load only a part"),
        (make_policy("llama", 2, tie_word_embeddings=False), {}, "are one tensor in vLLM"),
        (adapted_head, {}, "are one tensor in vLLM"),
        (good, {"to": [url, url.replace("127.0.0.1", "localhost")]}, "are one server"),
        (good, {"api_key": "wrong"}, "answered /v1/models with 401"),
    ]:
        with pytest.raises((ValueError, RuntimeError, ConnectionError), match=cause):
            WeightSync(send=model, **{"to": url} | options).run()
        assert not is_paused(url)
        assert_serves(url, logprobs_of(good))

    WeightSync(send=headed, to=url, ignore="v_head.*").run()
    assert_serves(url, logprobs_of(headed))


def test_the_manuals_lines_run(url, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    model = make_policy("llama", seed=7)
    code = manual_code("docs/vllm.md", "to=").replace("http://host:8000", url)
    exec(code, {"lockstep": lockstep, "model": model, "steps": 1})
    assert_serves(url, logprobs_of(model))


def test_a_server_that_is_not_there_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        url = f"http://127.0.0.1:{taken.getsockname()[1]}"
    with pytest.raises(ConnectionError, match=f"the server {url} did not answer"):
        sync_to(url, make_policy("llama", seed=1))


def test_equal_weights_that_compute_something_else_are_an_error(url):
    with pytest.raises(RuntimeError, match=f"{url} gives log-probabilities that differ"):
        sync_to(url, make_policy("llama", seed=1, hidden_act="gelu")).run()
    assert is_paused(url)


def test_a_request_in_flight_goes_on_with_the_new_weights(url):
    old, new = make_policy("llama", seed=1), make_policy("llama", seed=2)
    sync = sync_to(url, old)
    sync.run()
    old.load_state_dict(new.state_dict())
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(Client(url).complete, PROMPT, max_tokens=400, ignore_eos=True)
        time.sleep(0.3)
        sync.run()
        tokens = torch.tensor(PROMPT + answer.result()["choices"][0]["token_ids"])
    assert len(tokens) == len(PROMPT) + 400
    assert torch.equal(new(tokens[None]).logits[0, -21:-1].argmax(-1), tokens[-20:])


def test_a_delta_never_lands_on_weights_that_changed_behind_its_back(url):
    model = make_policy("llama", seed=1)
    sync = sync_to(url, model, deltas=True)
    sync.run()
    whole = sync.bytes_sent
    sync.run(version="unchanged")
    assert sync.bytes_sent < whole / 100
    assert Client(url).ask("/weight_info") == {"weight_version": "unchanged"}
    Client(url).ask("/weight_checker", {"action": "reset"})
    sync.run()
    assert_serves(url, logprobs_of(model))


def lora_in_the_background(rank, urls):
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    model = sharded(peft.get_peft_model(make_policy("llama", seed=1), config))
    sync = sync_to(urls[0], model)
    for added in [], urls[1:]:
        sync.to += added
        snapshot = logprobs_of(model)
        sync.run(block=False)
        train(model)
        sync.wait()
        for url in sync.to:
            assert_serves(url, snapshot)
        assert not torch.allclose(logprobs_of(model), snapshot, atol=1e-3)


def test_training_goes_on_while_an_adapter_is_merged_into_a_growing_list(servers):
    assert fork(2, lora_in_the_background, [server.url for server in servers]) == [None] * 2


def replicas_in_the_background(rank, url):
    model, snapshot, copied = make_policy("llama", seed=8), LocalWeights.snapshot, []

    def measured(pieces):
        copy = snapshot(pieces)
        tensors = {piece.tensor for weight in copy.weights.values() for piece in weight.views}
        copied.append(sum(tensor.numel() for tensor in tensors))
        return copy

    LocalWeights.snapshot = measured
    sync = sync_to(url, torch.nn.parallel.DistributedDataParallel(model))
    sync.run(block=False)
    sync.wait()
    assert_serves(url, logprobs_of(model))
    return copied[0] / model.num_parameters()


def test_ranks_that_have_the_same_weights_each_copy_only_a_share(url):
    shares = fork(2, replicas_in_the_background, url)
    assert sum(shares) == pytest.approx(1)
    assert max(shares) < 0.6


def zero3_trainer(rank, url):
    engine = under_zero3(model := make_policy("llama", seed=9))
    sync = sync_to(url, model)
    for block in True, False:
        step(engine)
        assert model.model.layers[0].mlp.up_proj.weight.shape == (0,)
        sync.run(block=block, verify=True)
        sync.wait()
        assert_serves(url, logprobs_of(engine))


@needs_deepspeed
def test_a_model_under_zero3_is_sent_from_its_partitions(url):
    assert fork(2, zero3_trainer, url) == [None] * 2


def test_an_adapter_on_tied_embeddings_is_merged(url):
    config = peft.LoraConfig(target_modules=["embed_tokens", "v_proj"], ensure_weight_tying=True)
    model = peft.get_peft_model(make_policy("llama", seed=1), config)
    sync = sync_to(url, model)
    for _ in range(2):
        train(model)
        sync.run()
        assert_serves(url, logprobs_of(model))


def another_trainer(rank, url):
    return error_of(lambda: sync_to(url, make_policy("llama", seed=2)).run())


def test_a_live_trainer_holds_the_server_until_it_lets_go(servers):
    (url, other), model = (server.url for server in servers), make_policy("llama", seed=1)
    held = f"ConnectionError: the server {url} is held by another trainer, process {os.getpid()}"
    sync = sync_to(url, model)
    sync.run()
    sync.to.append("http://127.0.0.1:1")  # The run fails, which ends its session.
    assert "did not answer" in error_of(sync.run)
    assert fork(1, another_trainer, url)[0].startswith(held)
    assert "is held by another WeightSync of this process" in another_trainer(0, url)
    assert not is_paused(url)
    assert_serves(url, logprobs_of(model))

    sync.to[:] = [other]
    sync.run()
    assert another_trainer(0, url) == "no error"
    sync.release()
    assert another_trainer(0, other) == "no error"
    sync.run()
    assert_serves(other, logprobs_of(model))
    del sync
    assert fork(1, another_trainer, other) == ["no error"]


def test_a_trainer_can_replace_its_own_weight_sync(url):
    for seed in 1, 2:
        sync = sync_to(url, model := make_policy("llama", seed))
        sync.run()
        assert_serves(url, logprobs_of(model))
    for each in sync_to(url, model, deltas=False), sync:
        train(model)
        each.run()
        assert_serves(url, logprobs_of(model))


@pytest.mark.slow
def test_a_trainer_whose_machine_has_gone_loses_the_server(url):
    subprocess.run(["ip", "address", "add", "10.9.9.9/32", "dev", "lo"], check=True)
    sync = sync_to(url, make_policy("llama", seed=1), address="10.9.9.9")
    sync.run()
    subprocess.run(["ip", "address", "del", "10.9.9.9/32", "dev", "lo"], check=True)
    assert "is held" in another_trainer(0, url)
    assert any(time.sleep(2) or another_trainer(0, url) == "no error" for _ in range(60))


def interrupted_everywhere(rank, url):
    """Ctrl-C reaches all ranks as the first sends its nth request, or as they send weights."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    model, request = sharded(make_policy("llama", seed=1)), client.Server._request
    dist.all_gather_object(processes := [None] * dist.get_world_size(), os.getpid())
    sync = sync_to(url, model, timeout=60)
    sync.run()

    def press_ctrl_c():
        for process in processes[1:]:
            os.kill(process, signal.SIGINT)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def interrupting(*args):
        if next(requests) == 0:
            press_ctrl_c()
        return request(*args)

    client.Server._request = interrupting
    for nth in range(-1, 11):  # A run that connects anew makes 11 requests before it compares.
        train(model)
        requests = itertools.count(-nth)
        if nth < 0 and rank == 0:
            midway(press_ctrl_c)
        if nth % 2 == 0 or nth > 5:
            sync.release()
        with pytest.raises(KeyboardInterrupt):
            sync.run()
        sync.run()
        assert_serves(url, logprobs_of(model))


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_run_after_a_ctrl_c_works(url, ranks):
    assert fork(ranks, interrupted_everywhere, url) == [None] * ranks


def wake(url, tag):
    Client(url).ask(f"/wake_up?tags={tag}", {})


@pytest.mark.parametrize("level", [1, 2])
def test_a_server_is_synced_between_waking_its_weights_and_its_cache(url, level):
    sync = sync_to(url, model := make_policy("llama", seed=level), deltas=True)
    for _ in range(3):
        Client(url).ask(f"/sleep?level={level}", {})
        train(model)
        assert "wake them first, with /wake_up?tags=weights" in error_of(sync.run)
        wake(url, "weights")
        sync.run()
        sync.run(verify=True)
        assert is_paused(url)
        wake(url, "kv_cache")
        assert_serves(url, logprobs_of(model))


def test_a_server_that_was_half_awake_is_compared_once_it_is_woken(url):
    sync = sync_to(url, make_policy("llama", seed=1, hidden_act="gelu"))
    Client(url).ask("/sleep?level=1", {})
    wake(url, "weights")
    sync.run()
    wake(url, "kv_cache")
    wait(sync._sync._servers._deferred_checks.futures.values())
    with pytest.raises(RuntimeError, match=f"{url} gives log-probabilities that differ"):
        sync.run()


def test_a_server_that_moves_its_experts_is_refused(url):
    def balance_experts(enabled):
        call = {"method": "claim_to_balance_experts", "args": [enabled]}
        Client(url).ask("/collective_rpc", call)

    balance_experts(True)
    error = another_trainer(0, url)
    balance_experts(False)
    assert error.startswith(f"ValueError: on the server {url}: vLLM balances the load")
    assert not is_paused(url)


def dying_trainer(rank, url, victim):
    sync = sync_to(url, sharded(make_policy("llama", seed=3)))
    if rank == victim:
        midway(lambda: os.kill(os.getpid(), signal.SIGKILL))
    return error_of(sync.run)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_server_stays_paused_after_its_trainer_dies_until_the_next(url, victim):
    results = fork(2, dying_trainer, url, victim)
    assert results.pop(victim) == DIED
    assert results[0].startswith(f"ConnectionError: no answer from rank {victim}")
    assert is_paused(url)
    sync_to(url, model := make_policy("llama", seed=4)).run()
    assert_serves(url, logprobs_of(model))


def losing_a_server(rank, urls, group):
    """The first server is first in each chain, so the second loses its source."""
    model = sharded(make_policy("llama", seed=5))
    sync, errors = sync_to(urls, model, timeout=8), []
    for fault in signal.SIGSTOP, signal.SIGKILL:
        sync.run()
        for url in urls:
            assert_serves(url, logprobs_of(model))
        train(model)
        if rank == 0:
            midway(lambda fault=fault: os.killpg(group, fault))
        errors.append(error_of(sync.run))
        assert_serves(urls[1], logprobs_of(model))
        if rank == 0 and fault == signal.SIGSTOP:
            os.killpg(group, signal.SIGCONT)
        dist.barrier()
    return errors


def test_a_stuck_or_dead_server_is_named_and_the_other_is_synced(servers):
    first, second = servers
    for stuck, dead in fork(2, losing_a_server, [first.url, second.url], first.group):
        assert stuck.startswith(f"ConnectionError: the server {first.url} is stuck")
        assert dead.startswith(f"ConnectionError: the server {first.url} did not answer")
        assert second.url not in stuck + dead


def test_a_half_updated_server_computes_nothing_and_catches_up_once_restarted(servers):
    server, model = servers[1], make_policy("llama", seed=6)
    sync = sync_to(server.url, model)
    sync.release()
    fork(2, dying_trainer, server.url, 0)
    server.ask("/resume", {})
    with pytest.raises((urllib.error.URLError, ConnectionError)):
        server.complete(PROMPT)
    assert "a mix of old and new weights" in server.log.read_text()

    server.close()
    server.start()
    assert "did not answer" in error_of(sync.run)
    server.wait()
    sync.run()
    assert_serves(server.url, logprobs_of(model))
