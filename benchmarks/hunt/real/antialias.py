"""Reduce images to one column each, as a profile of their rows."""

import torch

torch.manual_seed(0)
profiles = torch.nn.functional.interpolate(torch.rand(2, 3, 40, 24), (8, 1), mode="bilinear", antialias=True)
print("profile", profiles[0, 0, :, 0].tolist())
