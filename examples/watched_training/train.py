"""A small transformer on jagged batches. Run `pytest-njt watch train.py`, and then again with `--gate-dim 2`."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

HEADS, CLASSES = 4, 5


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.projections = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        normed = self.attention_norm(x)
        query, key, value = (each(normed).unflatten(-1, (HEADS, -1)).transpose(1, 2) for each in self.projections)
        heads = F.scaled_dot_product_attention(query, key, value, dropout_p=self.dropout.p * self.training)
        x = x + self.dropout(self.out(heads.transpose(1, 2).flatten(-2)))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class Classifier(nn.Module):
    def __init__(self, words, width=64, layers=2, dropout=0.1, gate_dim=-1):
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.blocks = nn.Sequential(*(Block(width, dropout) for _ in range(layers)))
        self.head = nn.Linear(width, CLASSES)
        self.gate_dim = gate_dim

    def forward(self, tokens):
        x = self.blocks(self.embedding(tokens)).unflatten(-1, (HEADS, -1))
        gated = x * x.softmax(self.gate_dim)
        pooled = gated.flatten(-2).to_padded_tensor(0.0).sum(1) / tokens.offsets().diff()[:, None]
        return self.head(pooled)


def batch(words, size=16):
    """Each sentence's class is that of its first word."""
    sentences = [torch.randint(words, (length,)) for length in torch.randint(4, 40, (size,)).tolist()]
    labels = torch.stack([sentence[0] % CLASSES for sentence in sentences])
    return torch.nested.nested_tensor(sentences, layout=torch.jagged), labels


def train(steps, words=500, **options):
    torch.manual_seed(0)
    model = Classifier(words, **options)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    for _ in range(steps):
        tokens, labels = batch(words)
        loss = F.cross_entropy(model(tokens), labels)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
    return loss.item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name, default in {"steps": 20, "words": 500, "width": 64, "layers": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--gate-dim", type=int, default=-1, help="2 meets a bug in the gradient of softmax")
    arguments = parser.parse_args()
    print(f"loss {train(**vars(arguments)):.6f}")
