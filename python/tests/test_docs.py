"""Checks the manual's links, and runs its examples on small stand-ins for data and models.

The tutorials need no stand-ins, and test_tutorials.py runs them.
"""

import json
import lzma
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

import lockstep
from forked import fork
from lockstep._planner.binary import find_binary
from manual import GUIDES, ROOT, TUTORIALS, read_blocks
from support import make_model, make_rows


def blocks(page, *languages):
    found = read_blocks((ROOT / page).read_text())
    return [block.text for block in found if block.info in languages]


def pages_with(*languages):
    return [page for page in GUIDES if blocks(page, *languages)]


@pytest.mark.parametrize("page", [*GUIDES, *TUTORIALS, "CHANGELOG.md"])
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text())
    for path, anchor in links:
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_table_of_tested_releases_has_every_pinned_release():
    page = (ROOT / "docs/development.md").read_text()
    rows = re.findall(r"^\| `([\w-]+)` (.*)", page, re.M)
    listed = {(name, release) for name, row in rows for release in re.findall(r"[\d.]+", row)}
    files = "python/oldest.txt", "Makefile", "testbed/install", "testbed/vllm/packages.txt"
    files += ("testbed/verl/packages.txt",)
    names = "torch|transformers|accelerate|trl|numpy|safetensors|ray|vllm|verl"
    pin = re.compile(rf"(?:^|')({names})(?:\[[\w-]+\])?==(\d+\.\d+)", re.M)
    for file in files:
        pinned = set(pin.findall((ROOT / file).read_text()))
        assert pinned, file
        assert pinned <= listed, file


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Return a directory with every file that an example names."""
    import datasets

    directory = tmp_path_factory.mktemp("project")
    rows = datasets.Dataset.from_list(make_rows(20))
    rows.to_json(directory / "train.jsonl")
    rows.to_parquet(directory / "data" / "train-0.parquet")
    datasets.DatasetDict(test=rows).save_to_disk(directory / "saved_dataset")
    (directory / "train.jsonl.xz").write_bytes(
        lzma.compress((directory / "train.jsonl").read_bytes())
    )
    make_model(vocab_size=128).save_pretrained(directory / "model")
    words = Tokenizer(models.WordLevel({str(n): n for n in range(128)}, unk_token="0"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0").save_pretrained(
        directory / "model"
    )
    (directory / "Llama-3.1-70B").mkdir()
    llama = {"model_type": "llama", "torch_dtype": "bfloat16", "vocab_size": 128256}
    llama.update(hidden_size=8192, intermediate_size=28672, num_hidden_layers=80)
    llama.update(num_attention_heads=64, num_key_value_heads=8)
    layouts, trace, _, _ = blocks("docs/formats.md", "json")
    for name, text in {
        "Llama-3.1-70B/config.json": json.dumps(llama),
        "pairs.jsonl": '{"chosen_input_ids": [1, 2], "rejected_input_ids": [3]}',
        "tasks.json": blocks("docs/schedule.md", "json")[0],
        "layouts.json": layouts,
        "trace.json": trace,
        # This machine has no GPU to give the roles.
        "job.yaml": re.sub(r"gpus: \S+", "gpus: 0", blocks("docs/run.md", "yaml")[0]),
        **dict.fromkeys(["train.py", "serve.py", "score.py"], ""),
    }.items():
        (directory / name).write_text(text)
    (directory / "bin").mkdir()
    for program in find_binary(), *filter(None, map(shutil.which, ["seq", "xzcat"])):
        (directory / "bin" / Path(program).name).symlink_to(program)
    return directory


def shell(command, directory):
    """Run a line with no cluster's commands or address in reach, and one pretend GPU."""
    env = {
        "PATH": str(directory / "bin"),
        "PYTHON_EXEC": sys.executable,
        "CUDA_VISIBLE_DEVICES": "0",
    }
    env.update(HF_TOKEN="token", SLURM_NNODES="4", id="lockstep-run-a")
    options = {"cwd": directory, "env": env, "capture_output": True, "text": True}
    return subprocess.run(["/bin/sh", "-c", command], **options)


def commands(page):
    """Yield each command line of Lockstep's, and the output that the page shows for it, if any."""
    for block in blocks(page, "sh"):
        for line in block.replace("\\\n", "").splitlines():
            if re.search(r"(^|[ (])lockstep ", line) and not line.startswith(("srun ", "python ")):
                yield line, None
    for block in blocks(page, "console"):
        yield from re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", block, re.M)


@pytest.mark.parametrize(("line", "shown"), [pair for page in GUIDES for pair in commands(page)])
def test_a_command_works_as_shown(project, line, shown):
    if "xzcat" in line and not shutil.which("xzcat"):
        pytest.skip("needs xz")
    done = shell(line, project)
    if re.search(r"--engine (ray|slurm)|lockstep (attach|stop)", line.partition(" #")[0]):
        # make test-cluster has the clusters. Here it must get as far as looking for one.
        assert done.returncode == 1, done.stderr
        assert re.search(r"RAY_ADDRESS|Slurm", done.stderr)
    else:
        assert done.returncode == 0, done.stderr
        assert shown in (None, done.stdout)


def test_the_formats_examples_are_read_and_written(project):
    assert shell("lockstep reshard --layouts layouts.json", project).returncode == 0
    done = shell("lockstep offload trace.json --budget 70 --prefetch 0 -o written.json", project)
    assert done.returncode == 0, done.stderr
    written = json.loads((project / "written.json").read_text())
    shown = json.loads(blocks("docs/formats.md", "json")[-1])
    assert shown.pop("summary").items() <= written.pop("summary").items()
    assert shown == written
    (project / "training.json").write_text(blocks("docs/formats.md", "json")[-2])
    assert "stored" in shell("lockstep offload training.json --budget 80", project).stdout


def the_readers_program(rank, directory):
    """Return the names that the examples take for granted."""
    model, dataset = AutoModelForCausalLM.from_pretrained(directory / "model"), make_rows(16)
    rollouts = [{**row, "reward": 1.0} for row in dataset]
    lengths = [len(row["input_ids"]) for row in dataset]
    return {
        "lockstep": lockstep,
        "torch": torch,
        "DataLoader": torch.utils.data.DataLoader,
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters()),
        "dataset": dataset,
        "lengths": lengths,
        "rollouts": rollouts,
        "loader": lockstep.PackedLoader(dataset, 256, model=None),
        "collate_fn": lockstep.PackedCollator(),
        "name": str(directory / "model"),
        "path": directory / "checkpoint.pt",
        "input_ids": torch.tensor([[1, 2, 3]]),
        "max_tokens": 256,
        "epochs": 1,
        "steps": 1,
        "device": "cpu",
        "mesh": None,
        "rank": rank,
        "ranks": 1,
        "trainer_ranks": [0],
        "trainer": model,
        "engine": model,
    }


def extras(page, rank, directory):
    """Return what is needed by only some pages, and slow to make."""
    if Path(page).stem in {
        *("README", "trainers", "frameworks", "dpo-grpo", "pack-model", "memory", "images")
    }:
        import accelerate
        import datasets
        import lightning
        import transformers
        import trl

        args = transformers.TrainingArguments(directory / "out", use_cpu=True)
        rows = datasets.Dataset.from_list(make_rows(16))
        accelerator = accelerate.Accelerator(cpu=True)
        pairs = datasets.Dataset.from_list([{"prompt": "1", "chosen": "2", "rejected": "3"}])
        libraries = {"trl": trl, "lightning": lightning, "pairs": pairs, "reward": len}
        libraries.update(MyTrainer=transformers.Seq2SeqTrainer)
        libraries.update(prompts=pairs, dpo_config=trl.DPOConfig("out", use_cpu=True, bf16=False))
        return {"args": args, "accelerator": accelerator, "dataset": rows, **libraries}
    if page == "docs/resume.md":
        from torchdata.stateful_dataloader import StatefulDataLoader

        return {"StatefulDataLoader": StatefulDataLoader}
    if page == "docs/offload.md":
        import peft
        from safetensors.torch import save_file

        save_file(torch.nn.Linear(4, 4).state_dict(), "net.safetensors")
        return {"peft": peft, "Net": lambda: torch.nn.Linear(4, 4)}
    if page == "docs/weight-sync.md":
        mlp = SimpleNamespace(gate_up_proj=torch.nn.Linear(4, 8))
        sizes = {"tp_rank": 0, "tp_size": 1, "hidden": 4, "inner": 6}
        return {"mlp": mlp, "w2": torch.ones(8, 6, 4), **sizes}
    if page == "docs/formats.md":
        shell("lockstep pack train.jsonl --ranks 1 --max-tokens 64 -o plan.safetensors", directory)
    return {}


def run_python(rank, page, directory):
    os.chdir(directory)
    names = the_readers_program(rank, directory) | extras(page, rank, directory)
    for block in blocks(page, "python"):
        offline = block.replace('"google-t5/t5-small"', "name")
        offline = offline.replace('to="http://host:8000"', "receive=engine")
        exec(re.sub(r"(trl\.\w+Config\(.*?)\)", r"\1, use_cpu=True, bf16=False)", offline), names)


# The page on vLLM needs a server, which make test-vllm has.
@pytest.mark.parametrize("page", sorted({*pages_with("python")} - {"docs/vllm.md"}))
def test_the_python_runs(project, page):
    ranks = 2 if page == "docs/weight-sync.md" else 1
    assert fork(ranks, run_python, page, project) == [None] * ranks


GO_PROGRAM = """package main

import (
    "context"

    "github.com/lockstep/lockstep/cluster"
    "github.com/lockstep/lockstep/cluster/ray"
    "github.com/lockstep/lockstep/pack"
)

var (
    ctx        context.Context
    lengths    []int32
    step, rank int
)

func main() {}
"""


def test_the_go_compiles(tmp_path):
    program = GO_PROGRAM
    for block in (block for page in GUIDES for block in blocks(page, "go")):
        defined = ", ".join(re.findall(r"^([\w, ]+) :=", block, re.M))
        body = block.replace("{ ... }", "{ panic(0) }")
        program += f"func _() {{\n{body}_ = []any{{{defined}}}\n}}\n"
    (tmp_path / "main.go").write_text(program)
    command = ["go", "build", "-trimpath", "-o", os.devnull, tmp_path / "main.go"]
    subprocess.run(command, cwd=ROOT, env={**os.environ, "CGO_ENABLED": "0"}, check=True)
