"""A model that inductor has compiled, in bf16 on the device."""

import copy
import logging
import unittest

import torch

import kinds
import lockstep
from device import DEVICE, needs_gpu
from graphs import Graphs, fresh_compiler, gradient_of, layers_of, varied_batches

TOLERANCE = 0.05


def llama(**settings):
    torch.manual_seed(0)
    return kinds.tiny("llama", head_dim=16, **settings).to(DEVICE, torch.bfloat16).train()


class Compile(unittest.TestCase):
    def setUp(self):
        logging.disable()
        self.addCleanup(logging.disable, logging.NOTSET)
        self.enterContext(fresh_compiler())

    def assert_same_gradient(self, compiled, plain, batch):
        gradients = []
        for model in (compiled, plain):
            torch.manual_seed(0)
            gradients.append(gradient_of(model, model(**batch).loss).float())
        got, want = gradients
        assert (got - want).norm() < TOLERANCE * want.norm()

    def test_one_graph_serves_all_batches(self):
        model, graphs = llama(), Graphs("inductor")
        batches = [
            *varied_batches(model, 3, device=DEVICE),
            *varied_batches(model, 2, shared=False, device=DEVICE),
        ]
        plain, compiled = copy.deepcopy(model), torch.compile(model, backend=graphs)
        for batch in batches:
            self.assert_same_gradient(compiled, plain, batch)
        assert [layers for layers in graphs.built if layers] == [2]
        assert graphs.run == [2] * len(batches)

    def test_a_checkpoint_repeats_the_dropout_of_attention(self):
        model = llama(attention_dropout=0.3, num_hidden_layers=1)
        (batch,) = varied_batches(model, 1, device=DEVICE)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        layer, calls = layers_of(model)[0], []
        layer.mlp.down_proj.weight.data.zero_()
        with layer.self_attn.register_forward_pre_hook(
            lambda *call: calls.append(call[-1]), with_kwargs=True
        ):
            model(**batch)
        layout = {name: calls[0][name] for name in ("attention_mask", "position_embeddings")}
        states = torch.randn_like(calls[0]["hidden_states"]).div(100).requires_grad_()
        # The compiler may draw other random numbers than a plain model. But what the layer adds is
        # linear in the values' weight, and the gradient shows that only if the dropout is the same.
        added = (torch.compile(layer, fullgraph=True)(states, **layout) - states).float()
        (added * added.detach()).sum().backward()
        weight = layer.self_attn.v_proj.weight
        ratio = (weight.grad.float() * weight.float()).sum() / added.square().sum()
        assert abs(ratio - 1) < TOLERANCE / 2

    @needs_gpu
    def test_cuda_graphs_follow_the_layout(self):
        model = llama(num_hidden_layers=1)
        lengths = [(40, 24), (9, 55), (30, 34), (20, 20, 24), (64,)]  # Each row has 64 tokens.
        batches = [
            lockstep.pack_step(kinds.texts(each), 64, model=model, device=DEVICE)[0]
            for each in lengths
        ]
        plain, compiled = copy.deepcopy(model), torch.compile(model, mode="reduce-overhead")
        for batch in batches:
            torch.compiler.cudagraph_mark_step_begin()
            self.assert_same_gradient(compiled, plain, batch)
