"""PAC-Bayes sharpness of a small trained network on 50,000 images, against bisection (Dziugaite et al. 2020)."""

import copy
import functools

import torch
import torch.nn.functional as F
from row import Row
from sklearn.datasets import load_digits
from torch import nn

import flatspeed as fs

IMAGES, THRESHOLD, LEVELS, DRAWS = 50_000, 0.1, 15, 10
BATCH = 256  # Larger batches fall out of the processor's cache, and are slower.


@functools.cache
def trained():
    "A small convolutional network, and the 50,000 noisy copies of scikit-learn's digits that it was trained on."
    digits = load_digits()
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        rows = torch.randint(len(digits.target), (IMAGES,))
        x = torch.tensor(digits.images / 16, dtype=torch.float32)[rows, None] + 0.1 * torch.randn(IMAGES, 1, 8, 8)
        y = torch.tensor(digits.target)[rows]
        features = nn.Conv2d(1, 12, 3, padding=1), nn.ReLU(), nn.Conv2d(12, 12, 3, stride=2, padding=1), nn.ReLU()
        model = nn.Sequential(*features, nn.Flatten(), nn.Linear(12 * 4 * 4, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for _ in range(2):
        for inputs, labels in zip(x.split(128), y.split(128), strict=True):
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
    return model.eval(), x, y


@torch.no_grad()
def bisection(model, x, y, tolerance):
    "Halve [0, 2] fifteen times, on the mean error of ten full passes. Stop once that is within `tolerance`."
    noisy, noise = copy.deepcopy(model), torch.Generator().manual_seed(0)
    low, high = 0.0, 2.0
    for _ in range(LEVELS):
        std, wrong = (low + high) / 2, 0
        for _ in range(DRAWS):
            for weight, original in zip(noisy.parameters(), model.parameters(), strict=True):
                weight.copy_(original + std * torch.randn(weight.shape, generator=noise))
            for inputs, labels in zip(x.split(BATCH), y.split(BATCH), strict=True):
                wrong += (noisy(inputs).argmax(1) != labels).sum()
        error = wrong / (DRAWS * len(y))
        if abs(error - THRESHOLD) < tolerance:
            break
        low, high = (low, std) if error > THRESHOLD else (std, high)
    return std


def agree(bisected, estimated):
    # Ten draws a level leave bisection's own answer uncertain by several percent.
    assert abs(bisected / estimated - 1) < 0.2, f"noise levels {bisected:.4f} and {estimated:.4f}"


def _row(tolerance, target, baseline):
    model, x, y = trained()
    weights = sum(weight.numel() for weight in model.parameters())
    return Row(
        baseline=lambda: bisection(model, x, y, tolerance),
        flatspeed=lambda: fs.measure(model, (x, y), measures="pac_bayes_sharpness", progress=False).pac_bayes_std,
        agree=agree,
        target=target,
        note=f"A net of {weights:,} weights on {IMAGES:,} noisy 8x8 digits. "
        f"Baseline: bisection in batches of {BATCH}, {baseline}.",
        repeats=3,
        warm_up=False,
    )


def sharpness():
    return _row(0.0, 20, f"{LEVELS} levels x {DRAWS} full passes")


def sharpness_early_stop():
    return _row(0.01, 10, "stopped once the error is within 0.01 of the threshold")


ROWS = {"sharpness": sharpness, "sharpness-early-stop": sharpness_early_stop}
