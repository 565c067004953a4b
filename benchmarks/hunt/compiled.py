"""Healthy work under torch.compile, in the many forms that a hunt must be quiet on."""

import argparse

import torch
import torch.utils.checkpoint
from torch import nn
from torch.nn import functional


def train(model, inputs, steps=2, autocast=False):
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-3)
    for _ in range(steps):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            output = model(inputs)
        functional.cross_entropy(output.flatten(1).float(), torch.zeros(len(output)).long().to(device)).backward()
        optimiser.step()
        optimiser.zero_grad()


def convolutions(dtype=torch.float32):
    def block(channels):
        return [nn.Conv2d(channels, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(inplace=True), nn.MaxPool2d(2)]

    model = nn.Sequential(*block(3), *block(32), *block(32), nn.Flatten(), nn.Linear(512, 10)).to(device, dtype)
    train(torch.compile(model), torch.randn(32, 3, 32, 32).to(device, dtype), steps=8)


def convolutions_in_bf16():
    convolutions(torch.bfloat16)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(100, 64), nn.Linear(64, 5)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), 2)

    def forward(self, tokens):
        return self.head(self.encoder(self.words(tokens)))


def transformer(autocast=False):
    model = Tagger().to(device)
    model.compile()
    tokens = torch.randint(100, (8, 24), device=device)
    train(model, tokens, steps=4, autocast=autocast)
    with torch.inference_mode():
        model.eval()(tokens)


def transformer_under_autocast():
    transformer(autocast=True)


def changing_shapes():
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Dropout(0.2), nn.LayerNorm(32)).to(device, torch.float16)
    compiled = torch.compile(model, dynamic=True)
    for rows in (5, 9, 33):
        train(compiled, torch.randn(rows, 16).to(device, torch.float16))


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.round()

    @staticmethod
    def backward(context, gradient):
        return gradient / 2


class Autoencoder(nn.Module):
    """It has random draws, checkpointing, a gradient of its own and a graph break."""

    def __init__(self):
        super().__init__()
        self.encode, self.decode = nn.Linear(16, 16), nn.Sequential(nn.Linear(8, 16), nn.Dropout(), nn.Tanh())

    def forward(self, x):
        mean, spread = self.encode(x).chunk(2, 1)
        code = Halved.apply(4 * mean) + spread.exp() * torch.randn_like(mean) * torch.rand(len(x), 1, device=x.device)
        if code.sum().item() > 1e9:
            return code
        return torch.utils.checkpoint.checkpoint(self.decode, code, use_reentrant=False)


def autoencoder():
    train(torch.compile(Autoencoder().to(device), mode="reduce-overhead"), torch.randn(12, 16, device=device))


def optimiser_step():
    model = nn.Linear(8, 8).to(device)
    optimiser = torch.optim.AdamW(model.parameters())
    step = torch.compile(optimiser.step)
    for _ in range(3):
        model(torch.randn(4, 8, device=device)).square().sum().backward()
        step()


@torch.library.custom_op("benchmark::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    assert x.dtype == torch.float32
    return 2 * x


doubled.register_fake(torch.empty_like)


def odds_and_ends():
    @torch.compile
    def step(scores, cache, window, place):
        cache.index_copy_(0, place, scores[:1])
        window.mul_(0.5)
        masked = scores.masked_fill(scores < -1, -torch.inf).softmax(1)
        unwritten = torch.empty_like(scores)
        unwritten[0] = 1
        wide = scores.bfloat16().cumsum(1)
        return masked.argmax(1), wide.topk(3).indices, scores.log(), doubled(cache).sum(), unwritten, scores[1:].T

    cache = torch.zeros(6, 50, device=device)
    for place in range(3):
        step(torch.randn(40, 50, device=device), cache, cache[2:4], torch.tensor([place], device=device))


if __name__ == "__main__":
    forms = [convolutions, convolutions_in_bf16, transformer, transformer_under_autocast, changing_shapes]
    forms = {form.__name__: form for form in [*forms, autoencoder, optimiser_step, odds_and_ends]}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("forms", nargs="*", help="with none, it lists them")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if not (chosen := parser.parse_args().forms):
        print(*forms)
    for name in chosen:
        torch.manual_seed(0)
        torch.compiler.reset()
        forms[name]()
