"""Fine-tunes DistilBERT at its published size as a classifier, with random weights and texts."""

import argparse

import torch
import transformers

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=6)
parser.add_argument("--batch", type=int, default=8)
parser.add_argument("--tokens", type=int, default=64)
parser.add_argument("--ragged", action="store_true", help="pad each batch to its own length")
parser.add_argument("--adam", choices=["foreach", "fused"], help="Trainer uses the fused one")
given = parser.parse_args()

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
config = transformers.DistilBertConfig()
model = transformers.DistilBertForSequenceClassification(config).to(device).train()
optimiser = torch.optim.AdamW(model.parameters(), lr=5e-5, **({given.adam: True} if given.adam else {}))
for step in range(given.steps):
    length = given.tokens - step % 16 * given.ragged
    tokens = torch.randint(1, config.vocab_size, (given.batch, length), device=device)
    mask = torch.arange(length, device=device) < torch.randint(length // 2, length + 1, (given.batch, 1), device=device)
    labels = torch.randint(2, (given.batch,), device=device)
    loss = model(input_ids=tokens * mask, attention_mask=mask.long(), labels=labels).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimiser.step()
    optimiser.zero_grad()
print(f"loss {loss.item()!r}")
