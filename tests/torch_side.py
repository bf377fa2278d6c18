"""Runs under PyTorch. It saves new models or loads fljax's, and writes their logits."""

import sys

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from benchmarks.torch_models import build

SHAPES = {"cnn": (1, 28, 28), "resnet18": (3, 32, 32)}

for name, shape in SHAPES.items():
    action, folder = sys.argv[1:]
    torch.manual_seed(action == "save")
    model = build(name, 10, shape[::-1])
    if action == "save":
        for _ in range(20):  # So that BatchNorm has statistics of its own.
            model(torch.rand(4, *shape))
        with torch.no_grad():
            for parameter in model.parameters():
                parameter += 0.1 * torch.randn_like(parameter) * (parameter.ndim == 1)
        save_file(model.state_dict(), f"{folder}/{name}.safetensors")
        np.save(f"{folder}/{name}.npy", torch.rand(8, *shape).numpy())
    else:
        model.load_state_dict(load_file(f"{folder}/{name}-back.safetensors"))
    logits = model.eval()(torch.from_numpy(np.load(f"{folder}/{name}.npy")))
    np.save(f"{folder}/{name}-{action}.npy", logits.detach().numpy())
