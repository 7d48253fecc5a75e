"""Learns to tell the speakers apart by their mean filterbanks."""

import torch

import featshard

store = featshard.open(snakemake.input[0].removesuffix(".done"))
speakers = sorted({item["speaker"] for item in store})
model = torch.nn.Sequential(torch.nn.LayerNorm(80), torch.nn.Linear(80, len(speakers)))
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
loader = featshard.loader(store, features=["fbank"], max_duration=30)
for epoch in range(10):
    loader.set_epoch(epoch)
    for batch in loader:
        means = batch["fbank"].sum(1) / batch["fbank_lengths"][:, None]
        labels = torch.tensor([speakers.index(speaker) for speaker in batch["speaker"]])
        loss = torch.nn.functional.cross_entropy(model(means), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
print(f"trained on {len(store)} items of {len(speakers)} speakers; last loss {loss.item():.3f}")
torch.save(model.state_dict(), snakemake.output[0])
