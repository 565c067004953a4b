"""The gradient of attention where a mask of the lowest float32 covers whole rows."""

import torch

torch.manual_seed(0)
queries, keys, values = (torch.randn(2, 2, 12, 8, requires_grad=True) for _ in range(3))
mask = torch.zeros(2, 1, 12, 12)
mask[1, :, :3] = torch.finfo(torch.float32).min
torch.nn.functional.scaled_dot_product_attention(queries, keys, values, mask).square().sum().backward()
print("size of the values' gradient", values.grad.norm().item())
