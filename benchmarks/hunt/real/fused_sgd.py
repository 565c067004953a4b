"""Train a small classifier in bf16 with fused SGD."""

import torch
from torch import nn

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 4)).bfloat16()
optimiser = torch.optim.SGD(net.parameters(), lr=0.01, fused=True)
features, labels = torch.randn(16, 32).bfloat16(), torch.randint(4, (16,))
for _ in range(3):
    optimiser.zero_grad()
    loss = nn.functional.cross_entropy(net(features), labels)
    loss.backward()
    optimiser.step()
    print("loss", loss.item())
