"""Programs keep working, and stored runs keep opening.

After adding to the public interface, record the addition: `python tests/test_promises.py`.
"""

import importlib
import inspect
import io
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest
import torch
import typer.main

import flatspeed as fs
from flatspeed.cli.main import app
from flatspeed.core.seeds import derive
from flatspeed.runner.opening import open_run
from flatspeed.runner.sweeping import plan_jobs, work_left
from flatspeed.training.scoring import score

HERE = Path(__file__).parent
SNAPSHOT, STORE = HERE / "public.json", HERE / "stores" / "format-1"


def parameters(function):
    "For each parameter: its position, if it has one, and its default."
    found = inspect.signature(function).parameters.values()
    return {
        each.name: [
            position if each.kind is each.POSITIONAL_OR_KEYWORD else each.kind.name.lower(),
            "required" if each.default is each.empty and not each.kind.name.startswith("VAR") else repr(each.default),
        ]
        for position, each in enumerate(found)
    }


def interface():
    named = {name: getattr(fs, name) for name in fs.__all__ if name not in ("optim", "plot")}
    for module in ("optim", "plot", "lightning", "transformers"):
        names = importlib.import_module(f"flatspeed.{module}")
        named |= {f"{module}.{name}": getattr(names, name) for name in names.__all__}
    named |= {"Spec.grid": fs.Spec.grid, "Spec.replace": fs.Spec.replace}
    named["optim.BasinHopping.restore_best"] = fs.optim.BasinHopping.restore_best
    found = {}
    for name, each in named.items():
        signed = each.__init__ if isinstance(each, type) else each
        found[name] = parameters(signed) if inspect.isfunction(signed) else {}
    for name, command in typer.main.get_command(app).commands.items():
        found[f"flatspeed {name}"] = {
            flag: ["option" if flag.startswith("-") else position, "required" if each.required else str(each.default)]
            for position, each in enumerate(command.params)
            for flag in each.opts + each.secondary_opts
        }
    return found


def breaks(old, new):
    "What a program written for `old` could trip over in `new`."
    found = [f"{name} is gone" for name in old if name not in new]
    for name in old.keys() & new.keys():
        found += [f"{name}: {arg} was {was}" for arg, was in old[name].items() if new[name].get(arg) != was]
        found += [
            f"{name}: needs {arg}" for arg, now in new[name].items() if arg not in old[name] and now[1] == "required"
        ]
    return found


def test_the_public_interface_only_grows():
    recorded, now = json.loads(SNAPSHOT.read_text()), interface()
    assert breaks(recorded, now) == []
    assert recorded == now, "Something was added. Record it: python tests/test_promises.py"


@pytest.mark.parametrize(
    ("changed", "broken"),
    [
        (lambda x, *, seed=0, more=1: 0, False),
        (lambda x, *, seed=1: 0, True),
        (lambda x: 0, True),
        (lambda y, *, seed=0: 0, True),
        (lambda y=0, x=0, *, seed=0: 0, True),
        (lambda x, *, more, seed=0: 0, True),
    ],
)
def test_the_snapshot_notices_breaks(changed, broken):
    assert bool(breaks({"f": parameters(lambda x, *, seed=0: 0)}, {"f": parameters(changed)})) == broken


def test_importing_loads_nothing_heavy():
    code = "import sys, flatspeed; sys.exit(bool({'torch', 'pandas', 'numpy'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.filterwarnings("error::flatspeed.core.errors.FlatspeedWarning")
def test_a_store_of_format_1_opens_whole(tmp_path):
    store = shutil.copytree(STORE / "runs", tmp_path / "runs")
    for table in ("runs", "epochs"):
        expected = pd.read_csv(STORE / f"{table}.csv")
        loaded = pd.read_csv(io.StringIO(fs.load(store, table=table).to_csv()))
        pd.testing.assert_frame_equal(loaded[expected.columns], expected, check_exact=True)
    runs = fs.load(store)
    assert set(runs.status) == {"converged", "budget", "diverged"}
    for run in runs[runs.status != "diverged"].itertuples():
        model, data, _ = open_run(store, run.key, device="cpu")
        views = derive(run.seed, "final", "train")  # The stream on which the run was scored.
        assert score(model, data, seed=views)["loss"] == pytest.approx(run.train_loss, rel=1e-3)


def test_a_store_of_format_1_is_still_a_cache(tmp_path):
    "Its specs have the keys that they had, and its unfinished run goes on from its checkpoint."
    store = shutil.copytree(STORE / "runs", tmp_path / "runs")
    specs = {
        path.parent.name: fs.Spec(**json.loads(path.read_text())["content"]["spec"])
        for path in store.glob("*/spec.json")
    }
    jobs = plan_jobs(specs.values(), store)
    assert [job.key for job in jobs] == list(specs)
    assert sorted(map(work_left, jobs)) == ["cached", "cached", "cached", "resume"]
    (checkpoint,) = store.glob("*/checkpoint.bin")
    saved = torch.load(io.BytesIO(checkpoint.read_bytes()[64:]), weights_only=True)["history"]
    with ThreadPoolExecutor(1) as here:
        fs.sweep(specs.values(), store=store, executor=here, progress=False)
    epochs = fs.load(store, table="epochs", keys=checkpoint.parent.name)
    assert len(epochs) > len(saved) and epochs.seconds[: len(saved)].tolist() == [row["seconds"] for row in saved]


if __name__ == "__main__":
    now = interface()
    if SNAPSHOT.exists() and (found := breaks(json.loads(SNAPSHOT.read_text()), now)):
        sys.exit("Not recorded, because these would break programs:\n" + "\n".join(found))
    lines = [f" {json.dumps(name)}: {json.dumps(each)}" for name, each in sorted(now.items())]
    SNAPSHOT.write_text("{\n" + ",\n".join(lines) + "\n}\n")
