"""Tiny models that take images, and rows for them as their processors would make them."""

from collections.abc import Callable
from dataclasses import dataclass
from unittest import SkipTest

import torch
import transformers as hf

from kinds import SIZES, VERSION_4

IMAGE, VIDEO, START, END = 190, 191, 192, 193
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
TOWER |= {"num_attention_heads": 2, "patch_size": 2}


@dataclass
class Family:
    """A model, and a function that returns the tokens and the inputs of an image of some size."""

    model: torch.nn.Module
    image: Callable
    token_types: str | None = None

    def row(self, *parts):
        """Return a row. A number stands for so many tokens, and (seed, size) for an image.

        A text is the same wherever its length is, so rows that begin alike share a prefix.
        """
        tokens, labels, images = [], [], []
        for part in parts:
            if isinstance(part, int):
                own = torch.randint(3, IMAGE, (part,), generator=seeded(part)).tolist()
                labels += own
            else:
                own, inputs = self.image(seeded(part[0]), part[1])
                labels += [-100] * len(own)
                images.append(inputs)
            tokens += own
        row = {"input_ids": tokens, "labels": [-100, *labels[1:]]}
        if self.token_types:
            row[self.token_types] = [int(token == IMAGE) for token in tokens]
        return row | joined(images)

    def rows(self):
        """Return rows with a shared image, other pixels, several images, other sizes, and none."""
        a, b, c = (0, 2), (1, 2), (2, 3)
        parts = [
            (5, a, 9),
            (5, a, 30),
            (5, b, 9),
            (41,),
            (5, a, 4, c, 7),
            (c, a, 6),
            (8,),
            (5, a, 9),
        ]
        return [self.row(*each) for each in parts]


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def joined(images):
    """Join the inputs of some images or rows, and pad them as a processor does."""
    names = {name for image in images for name in image if name.startswith(("pixel", "image"))}
    values = {name: [image[name] for image in images if name in image] for name in names}
    return {name: torch.cat([*map(_padder(own), own)]) for name, own in values.items()}


def _padder(values):
    shape = torch.tensor([value.shape for value in values]).amax(0)

    def pad(value):
        padded = value.new_zeros(len(value), *shape[1:])
        padded[tuple(map(slice, value.shape))] = value
        return padded

    return pad


def padded(rows, side="right"):
    """Collate rows as a processor does. No label is predicted by padding."""
    width = max(len(row["input_ids"]) for row in rows)

    def column(values, filling):
        lacking = [[filling] * (width - len(own)) for own in values]
        pairs = zip(*((values, lacking) if side == "right" else (lacking, values)), strict=True)
        return torch.tensor([first + second for first, second in pairs])

    names = [name for name, value in rows[0].items() if isinstance(value, list)]
    batch = {n: column([row[n] for row in rows], -100 * (n == "labels")) for n in names}
    batch["attention_mask"] = column([[1] * len(row["input_ids"]) for row in rows], 0)
    return batch | joined(rows)


def _built(kind, **settings):
    if kind not in hf.CONFIG_MAPPING:
        raise SkipTest(f"this transformers has no {kind}")
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(kind, **settings)
    return hf.AutoModelForImageTextToText.from_config(config).train()


def qwen(kind="qwen3_vl", tower=(), **text):
    rope = {"rope_type": "default", "rope_theta": 1e2, "mrope_section": [2, 1, 1]}
    text = SIZES | {"rope_scaling" if VERSION_4 else "rope_parameters": rope} | text
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision |= {"out_hidden_size": 32, "patch_size": 2, "initializer_range": 0.2}
    vision |= {
        "qwen2_vl": {"embed_dim": 16, "hidden_size": 32},
        "qwen2_5_vl": {"window_size": 8, "fullatt_block_indexes": [1]},
    }.get(kind, {"deepstack_visual_indexes": [0], "num_position_embeddings": 16})
    vision.update(tower)
    ids = {"image_token_id": IMAGE, "video_token_id": VIDEO, "vision_start_token_id": START}

    def image(generator, size):
        inputs = {"pixel_values": torch.randn(12 * size, 24, generator=generator)}
        inputs["image_grid_thw"] = torch.tensor([[1, 6, 2 * size]])
        return [START, *[IMAGE] * 3 * size, END], inputs

    model = _built(kind, text_config=text, vision_config=vision, **ids)
    return Family(model, image, None if VERSION_4 else "mm_token_type_ids")


def qwen_with_wide_tower():
    return qwen(tower={"intermediate_size": 4096})


def qwen_hybrid():
    sizes = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
    layers = ["linear_attention", "full_attention"]
    return qwen("qwen3_5", layer_types=layers, linear_num_value_heads=2, head_dim=32, **sizes)


def gemma3():
    text = SIZES | {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
    ids = {"image_token_index": IMAGE, "boi_token_index": START, "eoi_token_index": END}
    vision = TOWER | {"image_size": 12}
    model = _built("gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=9, **ids)
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.3)

    def image(generator, size):
        pixels = torch.randn(1, 3, 12, 12, generator=generator)
        return [START, *[IMAGE] * 9, END], {"pixel_values": pixels}

    return Family(model, image, "token_type_ids")


def gemma4(window=12):
    text = SIZES | {"layer_types": ["sliding_attention", "full_attention"]}
    text |= {"sliding_window": window}
    text |= {"use_bidirectional_attention": "vision", "global_head_dim": 8}
    text |= {"vocab_size_per_layer_input": 200, "hidden_size_per_layer_input": 4}
    vision = TOWER | {"num_key_value_heads": 2, "head_dim": 8, "pooling_kernel_size": 2}
    vision |= {"position_embedding_size": 16}
    ids = {"image_token_id": IMAGE, "video_token_id": VIDEO, "audio_token_id": 194}

    def image(generator, size):
        grid = torch.cartesian_prod(torch.arange(6), torch.arange(2 * size)).flip(1)
        positions = torch.nn.functional.pad(grid, (0, 0, 0, 48 - len(grid)), value=-1)
        inputs = {"pixel_values": torch.rand(1, 48, 12, generator=generator)}
        return [START, *[IMAGE] * 3 * size, END], inputs | {"image_position_ids": positions[None]}

    model = _built("gemma4", text_config=text, vision_config=vision, **ids)
    return Family(model, image, "mm_token_type_ids")


def llava():
    """Its images have no tokens around them, so two of them may touch."""
    vision = TOWER | {"model_type": "clip_vision_model", "image_size": 6}
    text = SIZES | {"model_type": "llama"}

    def image(generator, size):
        return [IMAGE] * 9, {"pixel_values": torch.randn(1, 3, 6, 6, generator=generator)}

    settings = {"image_token_index": IMAGE, "vision_feature_layer": -1}
    return Family(_built("llava", text_config=text, vision_config=vision, **settings), image)


def pixtral():
    """Each line of an image ends with a token of its own, and the pixels are padded."""
    vision = TOWER | {"model_type": "pixtral", "image_size": 16, "head_dim": 8}
    text = SIZES | {"model_type": "mistral"}

    def image(generator, size):
        inputs = {"pixel_values": torch.randn(1, 3, 8, 4 * size, generator=generator)}
        inputs["image_sizes"] = torch.tensor([[8, 4 * size]])
        return [*[IMAGE] * size, START, *[IMAGE] * size, END], inputs

    model = _built("mistral3", text_config=text, vision_config=vision, image_token_index=IMAGE)
    return Family(model, image)


def idefics():
    """Its pixels have an axis for the rows, and one for the images of each row."""
    text = SIZES | {"model_type": "llama"}

    def image(generator, size):
        pixels = torch.randn(1, 1, 3, 8, 8, generator=generator)
        return [START, *[IMAGE] * 4, START], {"pixel_values": pixels}

    settings = {"vision_config": TOWER | {"image_size": 8}, "pad_token_id": 0}
    return Family(_built("idefics3", text_config=text, image_token_id=IMAGE, **settings), image)


def paligemma():
    """The text of its prompt attends both ways too, so an image depends on what follows it."""
    vision = TOWER | {"model_type": "siglip_vision_model", "image_size": 6}
    text = SIZES | {"model_type": "gemma"}
    settings = {"image_token_index": IMAGE, "projection_dim": 32, "hidden_size": 32}
    model = _built("paligemma", text_config=text, vision_config=vision, **settings)
    return Family(model, llava().image, "token_type_ids")


def gradient(model):
    """Return the gradient of all trained weights, with NaN for those that have none."""
    trained = (p for p in model.parameters() if p.requires_grad)
    parts = [torch.full(p.shape, torch.nan) if p.grad is None else p.grad for p in trained]
    whole = [part.full_tensor() if hasattr(part, "full_tensor") else part for part in parts]
    model.zero_grad()
    return torch.cat([part.flatten().float().cpu() for part in whole])


def assert_same_gradient(got, want, tolerance=1e-4):
    assert torch.equal(got.isnan(), want.isnan())
    assert (got - want).nan_to_num().norm() <= tolerance * want.nan_to_num().norm()


def count_work(model):
    """Return a dict that holds the tokens and the pixels of the model's latest call."""
    work = {}

    def count(module, args, kwargs):
        pixels = kwargs.get("pixel_values")
        work.update(tokens=kwargs["input_ids"].numel(), pixels=0 if pixels is None else len(pixels))

    model.base_model.register_forward_pre_hook(count, with_kwargs=True)
    return work
