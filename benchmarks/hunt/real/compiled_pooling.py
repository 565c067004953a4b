"""The gradient of a compiled network that pools with ceil_mode. Reported as pytorch 198119."""

import torch
from torch import nn

torch.manual_seed(0)
network = torch.compile(nn.Sequential(nn.Conv2d(3, 4, 1), nn.AvgPool2d(3, 2, ceil_mode=True)))
images = torch.randn(2, 3, 10, 10, requires_grad=True)
network(images).square().sum().backward()
print("saliency of the last pixel:", images.grad[:, :, -1, -1].abs().sum().item())
