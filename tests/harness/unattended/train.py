"""A PyTorch training job that knows nothing of gputrail. It runs for the seconds it is given."""

import json
import sys
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.set_num_threads(1)
words = torch.randint(16, (4096, 8))
loader = DataLoader(TensorDataset(words, words.flip(1)), 32, shuffle=True, num_workers=2)
model = nn.Sequential(
    nn.Embedding(16, 64),
    nn.TransformerEncoderLayer(64, 4, 256, batch_first=True),
    nn.Linear(64, 16),
)
optimizer = torch.optim.AdamW(model.parameters())

steps, end = 0, time.monotonic() + float(sys.argv[1])
while time.monotonic() < end:
    for inputs, targets in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten()).backward()
        optimizer.step()
        steps += 1
print(json.dumps({"steps": steps}))
