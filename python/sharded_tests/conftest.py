import os

# FSDP, DeepSpeed and Liger's Triton kernels all run on a CPU with these.
os.environ.update(ACCELERATE_TORCH_DEVICE="cpu", DS_ACCELERATOR="cpu", TRITON_INTERPRET="1")
os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", OMP_NUM_THREADS="1")
