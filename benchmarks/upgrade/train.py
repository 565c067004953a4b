"""A small image model with attention, trained for a few steps. It is what the gate's benchmark checks."""

import sys

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
batch, width = (256, 256) if device == "cuda" else (16, 64)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, width, 3, 2, 1), nn.GroupNorm(8, width), nn.GELU())
        self.body = nn.Conv2d(width, width, 3, padding=1)
        self.mixer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
        self.head = nn.Linear(width, 10)

    def forward(self, images):
        features = self.body(self.stem(images))
        tokens = self.mixer(features.flatten(2).transpose(1, 2))
        return self.head(tokens.mean(1))


model = Model().to(device)
optimiser = torch.optim.AdamW(model.parameters())
for _ in range(int(sys.argv[1]) if len(sys.argv) > 1 else 10):
    images, labels = torch.randn(batch, 3, 32, 32, device=device), torch.randint(10, (batch,), device=device)
    optimiser.zero_grad()
    loss = nn.functional.cross_entropy(model(images), labels)
    loss.backward()
    optimiser.step()
print(f"loss {loss.item():.3f}")
