"""The device under test. DEVICE=cpu rehearses these tests where there is no GPU."""

import os
import unittest

import torch

DEVICE = torch.device(os.environ.get("DEVICE", "cuda"))
ON_GPU = DEVICE.type == "cuda"

if ON_GPU and not torch.cuda.is_available():
    raise SystemExit("torch finds no GPU\nhint: to rehearse on a CPU, run make test-gpu DEVICE=cpu")
torch.backends.cudnn.allow_tf32 = False  # so that float32 means float32 in convolutions too

needs_gpu = unittest.skipUnless(ON_GPU, "needs a GPU")
