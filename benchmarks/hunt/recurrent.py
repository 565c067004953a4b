"""An ordinary script that trains and runs an LSTM and a GRU, which a GPU hands whole to cuDNN or MIOpen."""

import itertools

import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
for layer, dtype in itertools.product((torch.nn.LSTM, torch.nn.GRU), (torch.float32, torch.float16, torch.bfloat16)):
    torch.manual_seed(0)
    network = layer(32, 64, num_layers=2, batch_first=True, bidirectional=True).to(device, dtype)
    optimiser = torch.optim.SGD(network.parameters(), lr=0.01)
    sequences, targets = (torch.randn(8, 20, width).to(device, dtype) for width in (32, 128))
    for _ in range(2):
        optimiser.zero_grad()
        loss = torch.nn.functional.mse_loss(network(sequences)[0], targets)
        loss.backward()
        optimiser.step()
    with torch.inference_mode():
        network.eval()(sequences)
    print(f"{layer.__name__} {dtype}: loss {loss.item():.4f}")
