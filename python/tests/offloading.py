"""Models and helpers that the tests of offloading share."""

import os
import re
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import lockstep
from support import VOCABULARY, make_model

linux = pytest.mark.skipif(sys.platform != "linux", reason="maps and direct reads are for Linux")

WIDTH = 256
HIDDEN = [300, 8, 512, 260, 40, 400, 300, 280]  # Most are large enough to be read in whole pages.
ALL = tuple(range(len(HIDDEN)))
X = torch.randn(2, WIDTH, generator=torch.Generator().manual_seed(0))
BUDGET = 2_200_000  # About half the size of Blocks.

IDS = torch.randint(1, VOCABULARY, (2, 9), generator=torch.Generator().manual_seed(0))
PIXELS = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))
SMALL = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}


class Blocks(nn.Module):
    """Runs the blocks whose numbers ``order`` lists. A function in ``order`` is called instead."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, n), nn.Tanh(), nn.Linear(n, WIDTH)) for n in HIDDEN
        )

    def forward(self, order=ALL, x=X):
        for item in order:
            x = x + self.blocks[item](x) if isinstance(item, int) else item(x)
        return x


def on_meta(build=Blocks):
    """Build a frozen module on the meta device."""
    with torch.device("meta"):
        return build().requires_grad_(False)


def save(path, build=Blocks, seed=0):
    """Save a module with random weights, and return the path."""
    torch.manual_seed(seed)
    save_file(build().state_dict(), path)
    return path


def in_memory(path, build=Blocks):
    """Load a saved module in the ordinary way, to compare with."""
    model = on_meta(build)
    model.load_state_dict(load_file(path), assign=True)
    return model


def planned(path):
    """Offload a saved Blocks, and call it twice so that it has its plan."""
    offloaded = lockstep.offload(on_meta(), path, budget=BUDGET)
    offloaded(), offloaded()
    return offloaded


def bytes_read(offloaded, *orders):
    """Call an offloaded Blocks with each order, and return how many bytes that read."""
    before = offloaded.offload_stats.bytes_read
    for order in orders:
        offloaded(order)
    return offloaded.offload_stats.bytes_read - before


def drop_from_cache(path):
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        if sys.platform == "linux":
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def mappings(path):
    """Return the address ranges at which this process has mapped a file."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    bounds = [re.split("[- ]", line)[:2] for line in lines if line.endswith(str(path))]
    return [range(int(start, 16), int(stop, 16)) for start, stop in bounds]


def mapped_bytes_in_memory(path):
    """Return how many bytes of a file's mappings count towards this process's resident set."""
    pattern = rf"{re.escape(str(path))}\n(?:.*\n)*?Rss: +(\d+) kB"
    return 1024 * sum(map(int, re.findall(pattern, Path("/proc/self/smaps").read_text())))


def use_every_core(monkeypatch):
    """Make offloading find that operators leave no core for its reader thread."""
    monkeypatch.setattr(torch, "get_num_threads", os.cpu_count)


def interrupted(action, files):
    """Run an action repeatedly, with Ctrl-C at a new place each time, and yield after each run.

    The places are all those at which Python checks for signals, in the files that match a pattern.
    """
    places = set()

    def interrupt(frame, event, _):
        place = frame.f_code, frame.f_lasti
        watched = re.search(files, frame.f_code.co_filename)
        if watched and event in ("call", "c_return") and place not in places:
            places.add(place)
            raise KeyboardInterrupt

    tried = -1
    while tried < len(places):
        tried = len(places)
        try:
            sys.setprofile(interrupt)
            action()
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        yield
    assert tried > 20


def build(family):
    """Build a tiny transformers model of a family, with random weights."""
    torch.manual_seed(0)
    if family == "t5":
        sizes = {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 3, "num_heads": 2}
        config = transformers.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, **sizes)
        return transformers.T5ForConditionalGeneration(config)
    if family == "vit":
        config = transformers.ViTConfig(image_size=16, patch_size=4, intermediate_size=48, **SMALL)
        return transformers.ViTForImageClassification(config)
    if family == "resnet":
        config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[32, 32], depths=[3, 3])
        model = transformers.ResNetForImageClassification(config)
        model(PIXELS)  # moves the running statistics, which are buffers
        return model
    if family == "deberta-v2":  # reads its relative embeddings outside their module
        options = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], **SMALL}
        config = transformers.DebertaV2Config(
            vocab_size=VOCABULARY, intermediate_size=48, max_position_embeddings=16, **options
        )
        return transformers.DebertaV2ForTokenClassification(config)
    experts = {"num_local_experts": 12} if family == "mixtral" else {}
    return make_model(family, num_hidden_layers=4, max_position_embeddings=64, **experts)


def load_pair(directory, family, share=0.4, **options):
    """Return a family's model in memory, and the same model offloaded to a share of its size."""
    build(family).save_pretrained(directory, max_shard_size="60KB")
    kind = getattr(
        transformers, transformers.AutoConfig.from_pretrained(directory).architectures[0]
    )
    model = kind.from_pretrained(directory, **options)
    budget = int(share * size(model))
    return model, lockstep.offload_pretrained(directory, budget=budget, **options)


def size(model):
    return sum(parameter.nbytes for parameter in model.parameters())


def inputs(family):
    if family in ("vit", "resnet"):
        return {"pixel_values": PIXELS}
    return {"input_ids": IDS} | ({"decoder_input_ids": IDS[:, :4]} if family == "t5" else {})


def generate(model, tokens):
    """Generate so many tokens, and return the logits of each."""
    done = model.generate(
        IDS,
        attention_mask=torch.ones_like(IDS),
        min_new_tokens=tokens,
        max_new_tokens=tokens,
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.stack(done.logits)


def with_lora(model, checkpointing):
    """Add a LoRA to every linear layer. ``checkpointing`` is None, "plain" or "reentrant"."""
    torch.manual_seed(1)
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    if checkpointing is not None:
        model.activation_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
    return peft.get_peft_model(model.train(), config)


def train(model, family, steps, autocast=False):
    """Return the gradients of each step, in one tensor."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(trained, lr=0.1)
    torch.manual_seed(2)  # for dropout
    gradients = []
    for _ in range(steps):
        with torch.autocast("cpu", enabled=autocast):
            loss = model(**inputs(family)).logits.float().square().mean()
        loss.backward()
        gradients += [parameter.grad.flatten() for parameter in trained]
        optimizer.step()
        optimizer.zero_grad()
    return torch.cat(gradients)
