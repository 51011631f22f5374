"""Rows for a group of runs and for a single training step."""

import atexit
import contextlib
import functools
import io
import json
import multiprocessing
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import plain
import torch
import torch.nn.functional as F
from row import NotMeasured, Row

import flatspeed as fs
from flatspeed.models.nets import ConvNet
from flatspeed.runner.inputs import Examples, link
from flatspeed.spec import settings
from flatspeed.studies.flatness import SIZES
from flatspeed.training.gradients import Gradient, has_bfloat16
from flatspeed.training.memory import kept_memory

# After a fixed number of epochs the training error may be above 0.1, where the absolute threshold needs no search at
# all. So both sides search for 0.1 above the network's own error.
SWEEP = """
import json, sys, tempfile
import flatspeed as fs
with tempfile.TemporaryDirectory() as store:
    specs = [fs.Spec(**fields) for fields in json.loads(sys.argv[1])]
    measures = ["relative_sharpness", "value_sensitivity"]
    runs = fs.sweep(specs, store=store, measures=measures, progress=False, **json.loads(sys.argv[2]))
    print(runs.to_json(orient="records"))
"""


def script(*arguments):
    done = subprocess.run([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, text=True, check=True)
    return pd.read_json(io.StringIO(done.stdout))


def same_study(baseline, ours):
    "The two draw different random numbers, so they agree as two seeds do."
    np.testing.assert_allclose(ours.test_accuracy, baseline.test_accuracy, atol=0.08)
    np.testing.assert_allclose(ours.value_sensitivity, baseline.value_sensitivity, atol=0.12)
    for speed in ("sotl", "sotl_e", "tse_ema"):
        np.testing.assert_allclose(ours[speed].mean(), baseline[speed].mean(), rtol=0.2)
    assert abs(np.log(ours.relative_sharpness / baseline.relative_sharpness).mean()) / 2 < np.log(1.35)


def group_row(parts, specs, scale, device, target, note):
    budget = SIZES[scale].budget  # The measures get what `make paper` gives them at this scale.
    options = json.dumps({"device": device, "measure_options": budget and {"budget": budget}})
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    data = str(Path(folder, "data.npz"))
    np.savez(
        data,
        **{f"{axis}_{part}": array for part, pair in parts.items() for axis, array in zip("xy", pair, strict=True)},
    )
    specs = [spec.replace(data=data, stop_loss=None) for spec in specs]
    shared = ("depth", "lr", "epochs", "batch_size", "augment", "seed")
    theirs = [
        {name: getattr(spec, name) for name in shared} | {"channels": spec.width * (spec.width_unit or 25)}
        for spec in specs
    ]
    return Row(
        baseline=lambda: script(plain.__file__, data, json.dumps(theirs), device),
        flatspeed=lambda: script("-c", SWEEP, json.dumps([settings(spec) for spec in specs]), options),
        agree=same_study,
        target=target,
        note=f"{len(specs)} runs of {specs[0].epochs} epochs, half augmented, five measures, start-up included; {note}",
        repeats=2 if device == "cpu" else 1,
        warm_up=False,
    )


def group():
    base = SIZES["laptop"].base.replace(epochs=50, lr=0.003)
    try:
        parts = Examples(base, link(base)).parts
    except fs.FlatspeedError as error:
        raise NotMeasured(error) from error
    specs = [
        *base.replace(depth=4, width=16).grid(augment=[True, False]),
        *base.replace(depth=2, width=8).grid(augment=[False, True]),
    ]
    return group_row(
        parts,
        specs,
        "laptop",
        "cpu",
        3,
        f"{base.train_size} CIFAR-10 images, the laptop grid's largest and smallest net",
    )


def generated(count, rng):
    "Images of CIFAR's shape whose class is a faint tint, so that no download is needed."
    y = np.arange(count) % 10
    tints = np.random.default_rng(0).integers(0, 24, (10, 1, 1, 3), dtype=np.uint8)
    return rng.integers(0, 232, (count, 32, 32, 3), dtype=np.uint8) + tints[y], y


def group_cuda():
    if not torch.cuda.is_available():
        raise NotMeasured("there is no GPU")
    rng = np.random.default_rng(0)
    specs = SIZES["full"].base.replace(epochs=10, lr=0.003).grid(depth=[2, 4], width=[8, 12], augment=[True, False])
    parts = {"train": generated(10_000, rng), "test": generated(2_000, rng)}
    return group_row(
        parts, specs, "full", "cuda:0", 10, f"full-size nets, 10,000 generated images, {torch.cuda.get_device_name()}"
    )


@functools.cache
def steppers(precision):
    "A step of the depth-2, width-8 net on 32 images and one thread: in eager PyTorch, and as `fit` takes it."
    torch.set_num_threads(1)
    torch.manual_seed(0)
    x, y = torch.randn(32, 3, 32, 32), torch.randint(10, (32,))
    eager, ours = plain.skipinit(2, 200), ConvNet(3, 10, depth=2, channels=200)
    with torch.no_grad():
        for theirs, mine in zip(eager.parameters(), ours.parameters(), strict=True):
            theirs.add_(0.1 if theirs.ndim == 0 else 0)  # As in a net that has begun to use its branches.
            mine.copy_(theirs.permute(0, 2, 3, 1).flatten(1) if theirs.ndim == 4 else theirs)
    slow = torch.optim.SGD(eager.parameters(), lr=0.001, momentum=0.9)
    fast, gradient = (
        torch.optim.SGD(ours.parameters(), lr=0.001, momentum=0.9, fused=True),
        Gradient(ours, None, precision),
    )

    def eager_step():
        slow.zero_grad()
        loss = F.cross_entropy(eager(x), y)
        loss.backward()
        slow.step()
        return loss.item()

    return eager_step, lambda: fast.step(lambda: gradient(x, y)).item()


def ten_steps(precision, as_in_fit):
    with kept_memory() if as_in_fit else contextlib.nullcontext():
        return [steppers(precision)[as_in_fit]() for _ in range(10)]


def step(precision, target, tolerance):
    if precision == "bfloat16" and not has_bfloat16(torch.device("cpu")):
        raise NotMeasured("this processor has no bfloat16")
    # A process each: the allocator's settings would otherwise carry over from one side to the other.
    theirs, mine = (ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in range(2))
    return Row(
        baseline=lambda: theirs.submit(ten_steps, precision, False).result(),
        flatspeed=lambda: mine.submit(ten_steps, precision, True).result(),
        agree=lambda expected, found: np.testing.assert_allclose(found, expected, rtol=tolerance),
        target=target,
        note="ten steps of the depth-2, width-8 SkipInit net (200 channels), batch 32, one thread",
        repeats=9,
    )


ROWS = {
    "group": group,
    "step-fp32": lambda: step("float32", 1.2, 1e-4),
    "step-bf16": lambda: step("bfloat16", 2, 0.05),
    "group-cuda": group_cuda,
}
