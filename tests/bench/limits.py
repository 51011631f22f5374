"""Figures that have a bound rather than a baseline."""

import shutil
import statistics
import subprocess
import sys
import tempfile
import timeit
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from logs import log_rows
from training import MLP, mlp_epochs, mlp_precision, worker

import flatspeed as fs


def seconds(work, repeats=3):
    return statistics.median(timeit.repeat(work, number=1, repeat=repeats))


def megabytes(work):
    "The peak of what Python, NumPy and pandas allocate."
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def import_time():
    code = "import time; start = time.perf_counter(); import flatspeed; print(time.perf_counter() - start)"
    times = [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5)]
    yield "import flatspeed", statistics.median(times), "s", 0.3


def share_of_peak():
    torch.set_num_threads(1)
    square = torch.randn(2048, 2048, dtype=getattr(torch, mlp_precision()))
    peak = 2 * 2048**3 / min(timeit.repeat(lambda: square @ square, number=1, repeat=10))
    yield f"matrix-multiply peak of one core, {mlp_precision()}", peak / 1e9, "GFLOP/s", None
    # Two forward passes and the weights' gradient; every layer but the first also passes a gradient back.
    first, rest = 3072 * MLP["units"], (MLP["depth"] - 1) * MLP["units"] ** 2 + 10 * MLP["units"]
    flops = 2 * (3 * first + 4 * rest) * MLP["images"] * MLP["epochs"]
    yield (
        "share of that peak in mlp-epoch",
        flops / seconds(lambda: worker().submit(mlp_epochs, "ours").result(), 5) / peak,
        "",
        None,
    )


def growth(name, make, small, memory=True):
    "How time and memory grow for ten times the work. The bound leaves room for noise and for sorting's logarithm."
    few, many = make(small), make(10 * small)
    few()
    yield f"{name}: time", seconds(many) / seconds(few), "times", 13
    if memory:
        yield f"{name}: memory", megabytes(many) / megabytes(few), "times", 13


def correlating(runs):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({name: rng.integers(5, size=runs) for name in ("depth", "width", "lr")})
    table = table.assign(gen_gap=rng.normal(size=runs), sotl=lambda frame: frame.gen_gap + rng.normal(size=runs))
    return lambda: fs.correlate(table, measures="sotl", given=["depth", "width", "lr"])


def training(examples, epochs):
    net, data = torch.nn.Linear(64, 10), (torch.randn(examples, 64), torch.randint(10, (examples,)))
    return lambda: fs.fit(net, data, torch.optim.SGD(net.parameters(), lr=0.01), epochs=epochs, device="cpu")


def store_rows(folder):
    spec = fs.Spec(data="digits", model="mlp", epochs=20)
    with ThreadPoolExecutor(1) as here:
        (key,) = fs.sweep(spec, store=folder / "one", executor=here, keep_weights=False, progress=False).key

    def loading(runs):
        for run in range(runs):
            if not (copy := folder / str(runs) / f"{run:064x}").exists():
                shutil.copytree(folder / "one" / key, copy)
        return lambda: fs.load(folder / str(runs))

    yield "load, 10,000 runs", seconds(loading(10_000)), "s", 5
    yield from growth("load, ten times the runs", loading, 1_000)


def measure_all():
    with tempfile.TemporaryDirectory() as folder:
        found = [
            *import_time(),
            *share_of_peak(),
            *log_rows(Path(folder) / "logs"),
            ("correlate, 10,000 runs: time", seconds(correlating(10_000)), "s", 10),
            ("correlate, 10,000 runs: memory", megabytes(correlating(10_000)), "MB", 1000),
            *growth("correlate, ten times the runs", correlating, 10_000),
            *growth("fit, ten times the epochs", lambda epochs: training(500, epochs), 20),
            *growth("fit, ten times the examples", lambda examples: training(examples, 2), 5_000),
            *store_rows(Path(folder)),
        ]
    return [
        {
            "name": name,
            "value": value,
            "unit": unit,
            "bound": bound,
            "held": None if bound is None else bool(value <= bound),
        }
        for name, value, unit, bound in found
    ]
