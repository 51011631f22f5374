"""An ordinary training loop, without and with a `Tracker` at its defaults."""

import torch
import torch.nn.functional as F
from row import Row
from torch import nn

import flatspeed as fs

EXAMPLES, BATCH, EPOCHS = 4096, 64, 8


def tracker():
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randn(EXAMPLES, 3, 32, 32, generator=generator), torch.randint(10, (EXAMPLES,), generator=generator)

    def train(tracked):
        torch.manual_seed(0)
        blocks = [
            nn.Sequential(nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2))
            for before, after in [(3, 16), (16, 32), (32, 64)]
        ]
        model = nn.Sequential(*blocks, nn.Flatten(), nn.Dropout(0.1), nn.Linear(1024, 10))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
        watcher = fs.Tracker(model, (x, y)) if tracked else None
        for _ in range(EPOCHS):
            for rows in torch.randperm(EXAMPLES).split(BATCH):
                optimizer.zero_grad()
                loss = F.cross_entropy(model(x[rows]), y[rows])
                loss.backward()
                optimizer.step()
                if watcher:
                    watcher.step(loss)
            if watcher:
                watcher.epoch()
        if watcher:
            watcher.finish()
        return model.state_dict(), watcher

    def agree(plain, tracked):
        torch.testing.assert_close(tracked[0], plain[0], rtol=0, atol=0)
        assert tracked[1].history.m_sharpness.count() >= 3

    return Row(
        lambda: train(False),
        lambda: train(True),
        agree,
        target=1 / 1.1,
        repeats=2,
        warm_up=False,
        note=f"{EPOCHS * EXAMPLES // BATCH} steps of a small convolutional net, batch {BATCH}. The baseline is the "
        "same loop without the tracker, and ends with the same weights. The target is a cost of under 10%.",
    )


ROWS = {"tracker": tracker}
