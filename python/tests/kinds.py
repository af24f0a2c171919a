"""A tiny model of each kind that packing treats differently, with rows and the right gradient."""

import importlib.util
from dataclasses import dataclass, field
from unittest import SkipTest

import torch
import transformers as hf

SIZES = {
    "vocab_size": 200,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.1,
}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
LENGTHS = 7, 45, 12, 38, 21, 60, 9, 30, 16
BUDGET = 128
VERSION_4 = hf.__version__.startswith("4.")


@dataclass
class Case:
    model: torch.nn.Module
    layout: str
    rows: list = field(default_factory=lambda: texts())
    unit: str = "next"  # what the loss is a mean over


def tiny(family, head=hf.AutoModelForCausalLM, **settings):
    if family not in hf.CONFIG_MAPPING:
        raise SkipTest(f"this transformers has no {family}")
    return head.from_config(hf.AutoConfig.for_model(family, **SIZES | settings))


def texts(lengths=LENGTHS, prompt=3):
    rows = [torch.randint(3, 150, (n,)).tolist() for n in lengths]
    return [{"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]} for ids in rows]


def labelled(label):
    return [{**row, "labels": label(i, row["input_ids"])} for i, row in enumerate(texts())]


def adapted(kind, layout, **options):
    if not importlib.util.find_spec("peft"):
        raise SkipTest("needs peft")
    import peft

    config = getattr(peft, kind)(task_type="CAUSAL_LM", **options)
    return Case(peft.get_peft_model(tiny("llama"), config), layout)


def activated_lora():
    """As it is made, the adapter is zero and changes no output."""
    case = adapted("LoraConfig", "padded", alora_invocation_tokens=[160, 161])
    for row in case.rows:
        row["input_ids"][1:3] = 160, 161
    return case


def router_loss():
    """Equal rows route alike, so the auxiliary loss is the same however they are batched."""
    options = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5}
    return Case(tiny("mixtral", **options), "packed", texts([20]) * 14)


def drops_the_count():
    audio = {"d_model": 8, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 8}
    config = hf.Qwen2AudioConfig(text_config=SIZES | {"model_type": "qwen2"}, audio_config=audio)
    return Case(hf.Qwen2AudioForConditionalGeneration(config), "padded" if VERSION_4 else "packed")


def qwen_vl(images):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    name = "rope_scaling" if VERSION_4 else "rope_parameters"
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision.update(out_hidden_size=32, deepstack_visual_indexes=[0], patch_size=2)
    tokens = {"image_token_id": 190, "video_token_id": 191, "vision_start_token_id": 192}
    config = hf.Qwen3VLConfig(text_config=SIZES | {name: rope}, vision_config=vision, **tokens)
    rows = texts()
    for i, row in enumerate(rows if images else ()):
        side = 4 + 2 * (i % 2)  # the first row has as many patches as tokens
        image = [192] + [190] * (side * side // 4) + [3] * 4
        row["input_ids"], row["labels"] = (
            image + row["input_ids"],
            [-100] * len(image) + row["labels"],
        )
        row["pixel_values"] = torch.randn(side * side, 24)
        row["image_grid_thw"] = torch.tensor([[1, side, side]])
        if not VERSION_4:
            row["mm_token_type_ids"] = [int(token == 190) for token in row["input_ids"]]
    return Case(hf.Qwen3VLForConditionalGeneration(config), "packed", rows)


def token_types():
    dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    rows = [{**row, "token_type_ids": [t % 2 for t in row["input_ids"]]} for row in texts()]
    return Case(tiny("gpt2", **dropout), "padded" if VERSION_4 else "packed", rows)


def t5():
    sizes = {"d_kv": 8, "d_ff": 16, "num_layers": 1, "dropout_rate": 0.0}
    config = hf.T5Config(vocab_size=200, d_model=32, num_heads=2, decoder_start_token_id=0, **sizes)
    rows = labelled(lambda i, ids: ids[: 7 + i])  # the first target is as long as its source
    return Case(hf.T5ForConditionalGeneration(config), "padded", rows, "token")


def bart_decoder():
    sizes = {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 16}
    return Case(tiny("bart", dropout=0.0, **sizes), "padded" if VERSION_4 else "packed")


def classifier(family, label, **settings):
    model = tiny(family, hf.AutoModelForSequenceClassification, **settings)
    return Case(model, "padded", labelled(label), "sample")


def tagger():
    model = tiny("bert", hf.AutoModelForTokenClassification, num_labels=5, **NO_DROPOUT)
    return Case(model, "padded", labelled(lambda _, ids: [t % 5 for t in ids]), "token")


KINDS = {
    "llama": lambda: Case(tiny("llama"), "packed"),
    "eager": lambda: Case(tiny("llama", attn_implementation="eager"), "packed"),
    "token types": token_types,
    "sliding window": lambda: Case(tiny("gemma3_text", sliding_window=16), "packed"),
    "soft cap": lambda: Case(
        tiny("gemma2", attn_logit_softcapping=0.05, attn_implementation="eager"), "packed"
    ),
    "sinks": lambda: Case(
        tiny("gpt_oss", num_local_experts=2, num_experts_per_tok=2, sliding_window=16), "packed"
    ),
    "chunks": lambda: Case(llama4(attention_chunk_size=16), "packed"),
    "place in the batch": lambda: Case(unpackable(), "padded"),
    "alibi": lambda: Case(tiny("bloom"), "padded" if VERSION_4 else "packed"),
    "state space": lambda: Case(tiny("mamba", state_size=4, num_hidden_layers=1), "packed"),
    "hybrid": lambda: Case(tiny("lfm2", layer_types=["conv", "full_attention"]), "packed"),
    "router loss": router_loss,
    "drops the count": drops_the_count,
    "does not shift": bart_decoder,
    "lora": lambda: adapted("LoraConfig", "packed"),
    "activated lora": activated_lora,
    "prompt tuning": lambda: adapted("PromptTuningConfig", "padded", num_virtual_tokens=3),
    "classifier": lambda: classifier("llama", lambda i, _: i % 3, num_labels=3),
    "reward model": lambda: classifier("qwen2", lambda i, _: i / 4, num_labels=1),
    "several labels": lambda: classifier(
        "bert", lambda i, _: [float(i >> bit & 1) for bit in range(7)], num_labels=7, **NO_DROPOUT
    ),
    "tagger": tagger,
    "encoder-decoder": t5,
    "vision, text only": lambda: qwen_vl(images=False),
    "vision": lambda: qwen_vl(images=True),
}


def unpackable():
    """Return a model whose outputs depend on a token's index in the batch."""
    return llama4(floor_scale=100)


def llama4(**settings):
    experts = {"intermediate_size_mlp": 32, "num_local_experts": 2}
    return tiny("llama4_text", no_rope_layers=[1, 0], **experts, **settings)


def make(kind):
    torch.manual_seed(0)
    return KINDS[kind]()


def backward_alone(case):
    """Accumulate the gradient of the rows' mean loss, with one ordinary call for each."""
    first = case.unit == "next"
    counts = [
        1 if case.unit == "sample" else sum(label != -100 for label in row["labels"][first:])
        for row in case.rows
    ]
    for row, count in zip(case.rows, counts, strict=True):
        inputs = {k: v if torch.is_tensor(v) else torch.tensor([v]) for k, v in row.items()}
        if case.unit != "next" or getattr(case.model.config, "output_router_logits", False):
            loss = case.model(**inputs).loss
        else:
            labels = inputs.pop("labels")[0]
            logits = case.model(**inputs).logits[0, -len(labels) :]
            loss = torch.nn.functional.cross_entropy(logits[:-1], labels[1:])
        (loss * count / sum(counts)).backward()


def gradient(model):
    """Return and clear the gradient of the trained weights."""
    parts = [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()]
    model.zero_grad()
    return torch.cat([getattr(p, "full_tensor", p.clone)().flatten() for p in parts])


def expected(kind):
    case = make(kind)
    backward_alone(case)
    return gradient(case.model)


def assert_same_gradient(got, want):
    assert (got - want).norm() < 1e-4 * want.norm()
