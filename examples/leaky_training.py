"""Train one tiny transformer with and without the causal mask, and catch the leak at step 0.

    python examples/leaky_training.py [--steps N] [--picture FILE]

Needs torch and matplotlib. It downloads nothing, and takes under a minute on a CPU.
"""

import argparse
import math
import random
import textwrap
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from torch import nn

import attnmask as am

# The language: each sentence takes one choice from each slot, so no honest model predicts it all.
SLOTS = [
    ["the", "a", "one", "my"],
    ["red", "old", "shy", "big", "wet", "calm", "tiny", "wild"],
    ["cat", "dog", "fox", "owl", "hen", "bee", "ant", "elk"],
    ["sees", "likes", "hears", "finds", "feeds", "meets", "helps", "fears"],
]
SENTENCE = [*SLOTS, *SLOTS[:3], ["."]]
WORDS = [".", *[word for slot in SLOTS for word in slot]]
BEST_HONEST_LOSS = sum(math.log(len(slot)) for slot in SENTENCE) / len(SENTENCE)
LENGTH, WIDTH, HEADS, BATCH = 24, 64, 4, 32


def sample_text(rng):
    """A batch of LENGTH + 1 token ids, each row starting anywhere in a sentence."""
    starts = [rng.randrange(len(SENTENCE)) for _ in range(BATCH)]
    slots = [[SENTENCE[(start + t) % len(SENTENCE)] for t in range(LENGTH + 1)] for start in starts]
    return torch.tensor([[WORDS.index(rng.choice(slot)) for slot in row] for row in slots])


class Attention(nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.mask = mask
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        return self.out(am.attention(q, k, v, self.mask).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(WIDTH), Attention(mask)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
        )

    def forward(self, x):
        x = x + self.attention(self.norm(x))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.words, self.places = nn.Embedding(len(WORDS), WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.Sequential(Block(mask), Block(mask))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, len(WORDS)))

    def forward(self, ids):
        return self.head(self.blocks(self.words(ids) + self.places.weight[: ids.shape[1]]))


def train(model, steps):
    rng, optimizer, losses = random.Random(0), torch.optim.AdamW(model.parameters(), 3e-3), []
    for _ in range(steps):
        ids = sample_text(rng)
        loss = nn.functional.cross_entropy(model(ids[:, :-1]).transpose(1, 2), ids[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@torch.no_grad()
def generate(model):
    ids = torch.full((BATCH, 1), WORDS.index("."))
    for _ in range(LENGTH):
        ids = torch.cat([ids, model(ids)[:, -1].softmax(-1).multinomial(1)], dim=1)
    return [[WORDS[token] for token in row[1:]] for row in ids.tolist()]


def share_grammatical(texts):
    """Of the sentences that have an end, the share that the language allows."""
    sentences = [[*part.split(), "."] for text in texts for part in " ".join(text).split(".")[:-1]]
    return sum(all(map(list.__contains__, SENTENCE, words)) for words in sentences) / len(sentences)


class Run(NamedTuple):
    name: str
    report: am.Report
    losses: list[float]
    texts: list[list[str]]


def run(name, mask, steps):
    torch.manual_seed(0)
    model = Transformer(mask)
    report = am.check_causal(model, sample_text(random.Random(1))[:2, :-1], exhaustive=True)
    print(f"== {name}, at step 0\n{report}")
    losses, texts = train(model, steps), generate(model)
    print(f"Loss after {steps} steps: {losses[-1]:.2f} (honest limit {BEST_HONEST_LOSS:.2f})")
    print(f"Grammatical sentences: {share_grammatical(texts):.0%}")
    print(f"It writes: {' '.join(texts[0])}\n")
    return Run(name, report, losses, texts)


def draw(causal, leaky):
    figure = Figure(figsize=(13.2, 4.5), layout="constrained")
    training, *checks = figure.subfigures(1, 3, width_ratios=[1.15, 1, 1])
    curves, writing = training.subplots(2, height_ratios=[2.2, 1])
    training.suptitle("The leaky model has the better loss, but writes badly", fontsize=10)
    curves.set(xlabel="step", ylabel="training loss")
    writing.axis("off")
    styles = zip((causal, leaky), ("#005c94", "#c95400"), checks, (1, 0.45), strict=True)
    for (name, report, losses, texts), colour, part, y in styles:
        curves.plot(losses, color=colour)
        curves.annotate(
            name, (len(losses), losses[-1] + 0.2), color=colour, ha="right", weight="bold"
        )
        text = f"{name}, {share_grammatical(texts):.0%} of sentences are grammatical:\n"
        text += textwrap.fill(" ".join(texts[0]), 62)
        writing.text(0, y, text, color=colour, fontsize=8.5, va="top")
        am.plot.report(report, figure=part)
        part.axes[0].set_title(f"{name}: check_causal at step 0", color=colour, fontsize=10)
    return figure


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--picture", default="leak.png")
    given = parser.parse_args(arguments)
    causal = run("causal mask", am.causal(), given.steps)
    leaky = run("no mask", am.bidirectional(), given.steps)
    draw(causal, leaky).savefig(given.picture, dpi=90)
    print(f"Saved {given.picture}")
    return causal, leaky


if __name__ == "__main__":
    torch.set_num_threads(1)  # a model this small gains nothing from more
    main()
