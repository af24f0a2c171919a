"""TRL's recipes on a dataset with an ``images`` column, to run with and without Lockstep."""

import random
import tempfile

import numpy as np
import pytest
import torch
import transformers as hf
import trl
from datasets import Dataset
from peft import LoraConfig
from PIL import Image
from safetensors.torch import save_model
from tokenizers import Tokenizer, models, pre_tokenizers

import lockstep
import recipes
import vision

pytest.importorskip("torchvision", reason="the processors of images need it")

SPECIAL = {vision.IMAGE: "<|image_pad|>", vision.VIDEO: "<|video_pad|>"}
SPECIAL |= {vision.START: "<|vision_start|>", vision.END: "<|vision_end|>"}
TEMPLATE = (
    "{% for m in messages %}{{ ' w3' if m.role == 'user' else ' w4' }}"
    "{% for part in ([{'text': m.content}] if m.content is string else m.content) %}"
    "{{ IMAGE if part.type == 'image' else part.text }}"
    "{% endfor %} w2{% endfor %}{{ ' w4' if add_generation_prompt else '' }}"
)


def processor(family):
    words = Tokenizer(models.WordLevel({SPECIAL.get(i, f"w{i}"): i for i in range(200)}, "w1"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    names = {"image_token": vision.IMAGE, "boi_token": vision.START, "eoi_token": vision.END}
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=words,
        eos_token="w2",
        pad_token="w0",
        extra_special_tokens={name: SPECIAL[token] for name, token in names.items()},
    )
    if family == "gemma3":
        images = hf.Gemma3ImageProcessor(size={"height": 12, "width": 12})
        template = TEMPLATE.replace("IMAGE", "'<|vision_start|>'")
        return hf.Gemma3Processor(images, tokenizer, chat_template=template, image_seq_length=9)
    images = hf.Qwen2VLImageProcessor(patch_size=2, size={"shortest_edge": 16, "longest_edge": 400})
    template = TEMPLATE.replace("IMAGE", "'<|vision_start|><|image_pad|><|vision_end|>'")
    return hf.Qwen3VLProcessor(images, tokenizer, hf.Qwen3VLVideoProcessor(), template)


def dataset(method, with_images):
    """Return rows with up to two images of a few. ``with_images`` says which rows have any."""
    draw = random.Random(0)
    sizes = (8, 8), (8, 8), (12, 16), (20, 8)
    pixels = (np.random.default_rng(n).integers(256, size=(*s, 3)) for n, s in enumerate(sizes))
    pictures = [Image.fromarray(each.astype(np.uint8)) for each in pixels]

    def turn(role):
        words = "".join(f" w{draw.randrange(5, vision.IMAGE)}" for _ in range(draw.randint(1, 14)))
        return [{"role": role, "content": words}]

    def row(number):
        images = draw.sample(pictures, 1 + (number % 3 == 0)) if with_images(number) else []
        prompt, answer, other = turn("user"), turn("assistant"), turn("assistant")
        return {"images": images} | {
            "SFT": {"messages": prompt + answer},
            "DPO": {"prompt": prompt, "chosen": answer, "rejected": other},
            "KTO": {"prompt": prompt, "completion": answer, "label": number % 3 > 0},
            "GRPO": {"prompt": prompt},
        }[method]

    return Dataset.from_list([row(number) for number in range(48)])


def new_trainer(
    method,
    packed,
    directory,
    family="qwen",
    lora=False,
    with_images=lambda n: n % 4,
    ours=(),
    **config,
):
    model = getattr(vision, family)().model
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(directory)  # the model's own method saves only on rank 0
    save_model(model, f"{directory}/model.safetensors", {"format": "pt"})
    given = {"model": type(model).from_pretrained(directory), "processing_class": processor(family)}
    given["train_dataset"] = given["eval_dataset"] = dataset(method, with_images)
    if lora:
        given["peft_config"] = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    if method == "GRPO":
        given["reward_funcs"] = recipes.reward
        config |= {"num_generations": 4, "max_completion_length": 9, "beta": 0.1}
        config["generation_kwargs"] = {"suppress_tokens": [*SPECIAL]}
    settings = recipes.COMMON | {"per_device_train_batch_size": 4} | config
    given["args"] = getattr(trl, f"{method}Config")(directory, **settings)
    if isinstance(packed, type):
        return packed(**given, **dict(ours))
    if packed:
        return getattr(lockstep, f"Packed{method}Trainer")(**given, **dict(ours))
    return getattr(trl, f"{method}Trainer")(**given)


def weights(model):
    whole = (p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters())
    return torch.cat([p.detach().flatten() for p in whole])


def train(method, packed, **case):
    """Return the change in the weights and the logs, and the pixels of each call with gradients."""
    with tempfile.TemporaryDirectory() as directory:
        trainer, calls = new_trainer(method, packed, directory, **case), []

        def note(module, args, kwargs):
            if torch.is_grad_enabled() and trainer.state.global_step:  # The first step also checks.
                pixels = kwargs.get("pixel_values")
                calls.append(0 if pixels is None else len(pixels))

        backbone = next(m for m in trainer.model.modules() if "language_model" in m._modules)
        backbone.register_forward_pre_hook(note, with_kwargs=True)
        before = weights(trainer.model)
        trainer.train()
        return ((weights(trainer.model) - before).tolist(), recipes.logs_of(trainer)[:-1]), calls
