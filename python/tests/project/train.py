"""DDP training that leaves in each weight how often one sample was trained on.

The argument is a directory for checkpoints. With two more, a step and a count, so many
attempts hang after that step.
"""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import lockstep

ROWS = 200

checkpoint = Path(sys.argv[1], "checkpoint.pt")
hang_after, hangs = map(int, sys.argv[2:] or (0, 0))

dist.init_process_group("gloo")
history = torch.nn.Embedding.from_pretrained(torch.zeros(ROWS, 1).double(), freeze=False)
loader = lockstep.PackedLoader([[row] * (2 + row % 13) for row in range(ROWS)], 40, model=None)
if checkpoint.exists():
    saved = torch.load(checkpoint)
    history.load_state_dict(saved["model"])
    loader.load_state_dict(saved["loader"])
model = torch.nn.parallel.DistributedDataParallel(history)
optimizer = torch.optim.SGD(model.parameters(), lr=1)

for step, batch in enumerate(loader, 1):
    # Filler has no labels, and a sample's second token is its first label.
    labels = batch["labels"][batch["position_ids"] == 1]
    (-model(labels[labels >= 0]).sum() * loader.num_replicas).backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 2 == 0 and dist.get_rank() == 0:
        draft = checkpoint.with_suffix(".new")
        torch.save({"model": history.state_dict(), "loader": loader.state_dict()}, draft)
        draft.replace(checkpoint)
    if step == hang_after and int(os.environ["TORCHELASTIC_RESTART_COUNT"]) < hangs:
        print("mid-epoch")
        time.sleep(600)

counts = history.weight.detach().round(decimals=6).unique().tolist()
print(f"{dist.get_world_size()} ranks end after {step} steps, with counts {counts}")
dist.barrier()
dist.destroy_process_group()
