"""Trains a small transformer to reverse its input. Afterwards: gputrail top --service reverser"""

import torch
from torch import nn

import gputrail

WORDS, LENGTH, WIDTH = 16, 8, 64


class Reverser(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.position = nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True) for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, words):
        hidden = self.embed(words) + self.position
        for layer in self.layers:
            hidden = layer(hidden)
        return self.head(hidden)


gputrail.start(service="reverser")

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = Reverser().to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
gputrail.instrument_torch(model)

for iteration in range(100):
    words = torch.randint(WORDS, (64, LENGTH), device=device)
    with gputrail.range("forward"):
        loss = nn.functional.cross_entropy(model(words).flatten(0, 1), words.flip(1).flatten())
    with gputrail.range("backward"):
        optimizer.zero_grad()
        loss.backward()
    with gputrail.range("optimizer"):
        optimizer.step()
    if iteration % 20 == 0:
        print(f"iteration {iteration}: loss {loss.item():.3f}")
