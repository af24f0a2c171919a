"""Measured time of a forward and a backward pass under pack_model, with little padding to skip."""

from functools import partial
from typing import Any

import common
import numpy as np
import torch
from segments import gain, timed

import lockstep
from recipes import VOCABULARY, small_model


def main() -> None:
    torch.set_num_threads(1)
    draw, table = np.random.default_rng(0), []
    for rows, width, padding in [
        *((8, width, 0.0) for width in (32, 512)),
        *((8, 256, padding) for padding in (0.02, 0.06, 0.15)),
        *((128, 16, padding) for padding in (0.0, 0.15, 0.3)),
    ]:
        lengths = np.linspace(width, width * (1 - 2 * padding), rows).round()
        mask = torch.from_numpy(np.arange(width) < lengths[:, None]).long()
        ids = torch.from_numpy(draw.integers(3, VOCABULARY, (rows, width))) * mask
        batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.where(mask > 0, -100)}

        def step(model: Any, batch: dict[str, Any] = batch) -> None:
            model(**batch).loss.backward()

        models = small_model().train(), lockstep.pack_model(small_model().train())
        seconds = timed(*(partial(step, model) for model in models), turns=15)
        table.append([f"{rows} x {width}", f"{padding:.0%}", gain(*seconds)])
    common.print_table(["Batch", "Padding", "As fast as the plain model"], table)


if __name__ == "__main__":
    main()
