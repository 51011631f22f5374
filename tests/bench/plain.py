"""The baseline: part of the first study as a researcher would write it, with PyTorch and torchvision alone.

python plain.py DATA.npz RUNS.json DEVICE
"""

import copy
import json
import sys

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset
from torchvision.transforms import v2


class Block(nn.Module):
    def __init__(self, inputs, channels):
        super().__init__()
        self.down = nn.Conv2d(inputs, channels, 3, stride=2, padding=1)
        self.inner, self.outer = nn.Conv2d(channels, channels, 1), nn.Conv2d(channels, channels, 1)
        self.alpha = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        h = F.relu(self.down(x))
        return F.relu(h + self.alpha * self.outer(F.relu(self.inner(h))))


def skipinit(depth, channels):
    blocks = [Block(channels if level else 3, channels) for level in range(depth)]
    net = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 10))
    for layer in net.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
            nn.init.zeros_(layer.bias)
    return net


class Transformed(Dataset):
    def __init__(self, x, y, transform):
        self.x, self.y, self.transform = x, y, transform

    def __len__(self):
        return len(self.y)

    def __getitem__(self, row):
        return self.transform(self.x[row]), self.y[row]


@torch.no_grad()
def evaluate(net, batches, device):
    loss = wrong = count = 0
    for x, y in batches:
        logits, y = net(x.to(device)), y.to(device)
        loss += F.cross_entropy(logits, y, reduction="sum")
        wrong += (logits.argmax(1) != y).sum()
        count += len(y)
    return float(loss) / count, float(wrong) / count


@torch.no_grad()
def noisy_error(net, std, batches, device, draws=10):
    noisy, errors = copy.deepcopy(net), []
    for _ in range(draws):
        for target, weight in zip(noisy.parameters(), net.parameters(), strict=True):
            target.copy_(weight + std * torch.randn_like(weight))
        errors.append(evaluate(noisy, batches, device)[1])
    return np.mean(errors)


def sharpness(net, threshold, batches, device):
    low, high = 0.0, 1.0
    for _ in range(15):
        std = (low + high) / 2
        low, high = (low, std) if noisy_error(net, std, batches, device) > threshold else (std, high)
    return 1 / std**2


def epochs(net, x, y, count, *, loader):
    "Train with a pass over the training set after each epoch. The batches come from a DataLoader, or by indexing."
    optimizer = torch.optim.SGD(net.parameters(), lr=0.001, momentum=0.9)
    for _ in range(count):
        if loader:
            shuffled, ordered = (
                DataLoader(TensorDataset(x, y), 256, shuffle=True),
                DataLoader(TensorDataset(x, y), 1024),
            )
        else:
            shuffled = ((x[rows], y[rows]) for rows in torch.randperm(len(x)).split(256))
            ordered = zip(x.split(1024), y.split(1024), strict=True)
        for inputs, targets in shuffled:
            optimizer.zero_grad()
            F.cross_entropy(net(inputs), targets).backward()
            optimizer.step()
        loss = evaluate(net, ordered, "cpu")[0]
    return loss


def run(spec, data, device):
    x, y, x_test, y_test = data
    mean, std = x.mean((0, 2, 3)), x.std((0, 2, 3))
    normalise = v2.Normalize(mean.tolist(), std.tolist())
    originals = TensorDataset(normalise(x), y)
    augment = v2.Compose([v2.RandomCrop(32, padding=4), v2.RandomHorizontalFlip(), normalise])
    train = Transformed(x, y, augment) if spec["augment"] else originals
    size = 64 if device == "cpu" else 1024
    loading = {} if device == "cpu" else {"num_workers": 8, "persistent_workers": True, "pin_memory": True}
    shuffled = DataLoader(train, spec["batch_size"], shuffle=True, **loading)
    ordered = DataLoader(train, size, **loading)

    torch.manual_seed(spec["seed"])
    net = skipinit(spec["depth"], spec["channels"]).to(device)
    optimizer = torch.optim.SGD(net.parameters(), lr=spec["lr"], momentum=0.9)
    losses = []
    for _ in range(spec["epochs"]):
        for inputs, targets in shuffled:
            optimizer.zero_grad()
            F.cross_entropy(net(inputs.to(device)), targets.to(device)).backward()
            optimizer.step()
        losses.append(evaluate(net, ordered, device)[0])

    batches = [(a.to(device), b.to(device)) for a, b in DataLoader(originals, size)]
    error = evaluate(net, batches, device)[1]
    return {
        "test_accuracy": 1 - evaluate(net, DataLoader(TensorDataset(normalise(x_test), y_test), size), device)[1],
        "sotl": sum(losses),
        "sotl_e": sum(losses[-50:]),
        "tse_ema": sum(0.95**epoch * loss for epoch, loss in enumerate(losses)),
        "relative_sharpness": sharpness(net, error + 0.1, batches, device),
        "value_sensitivity": noisy_error(net, 0.1, batches, device),
    }


if __name__ == "__main__":
    path, specs, device = sys.argv[1:]
    arrays = {name: torch.tensor(array) for name, array in np.load(path).items()}
    x, x_test = (arrays[name].permute(0, 3, 1, 2).contiguous() / 255 for name in ("x_train", "x_test"))
    data = x, arrays["y_train"], x_test, arrays["y_test"]
    print(json.dumps([run(spec, data, device) for spec in json.loads(specs)]))
