"""Rebuild the paper: `make paper`, `make report` and `make publish` call this."""

import argparse
import contextlib
import os
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import papermill
import torch

from flatspeed.cli.sweeps import duration
from flatspeed.core.devices import pick_device
from flatspeed.core.errors import FlatspeedError, choose, real
from flatspeed.report.assemble import build
from flatspeed.runner.cluster import cores
from flatspeed.studies import flatness, functions, optimizers
from flatspeed.studies.replication import SCORES, beside_print
from flatspeed.studies.results import SCALES, Results

ROOT = Path(__file__).resolve().parent.parent
STUDIES = {"flatness": flatness, "functions": functions, "optimizers": optimizers}
STARTED = time.monotonic()
RESERVE = 90  # Seconds of HOURS that are kept for starting a notebook, saving its results, and the PDF.


def chosen_groups(scale: str, names: str) -> list[tuple[str, str]]:
    "(study, group) for each of `names`, which are between commas; by default for all but those trained on request."
    owners = {group: name for name, study in STUDIES.items() for group in study.groups(scale)}
    wanted = [name.strip() for name in names.split(",")] if names else list(owners)
    owners |= dict.fromkeys(flatness.ON_REQUEST, "flatness")
    return [(owners[choose(f"{scale} group", group, owners)], group) for group in wanted]


def announce(scale: str, groups: list[tuple[str, str]]) -> None:
    "Say what each group costs here. A GPU's workers share it, so they count as one."
    gpus = torch.cuda.device_count() if pick_device().type == "cuda" else 0
    device = f"{gpus} x {torch.cuda.get_device_name()}" if gpus else f"{cores()} cores"
    print(f"Training times on {device}, without the measures, if nothing is cached and no run stops early:")
    for study, group in groups:
        runs, seconds = STUDIES[study].plan(scale, group)
        print(f"  {group:<16}{runs:>6,} runs   about {duration(seconds / min(runs, gpus or cores()))}", flush=True)


def show_rows(results: Results, group: str) -> None:
    "Print the rows of the first paper that a group repeats, with ours beside them."
    if group in results.groups(study := "flatness" if group == "rows" else "rows"):
        for _, row in beside_print(results.read(study).query("group == @group")).iterrows():
            chosen = ", a row on which the recipe was chosen" if row["calibration"] else ""
            print(f"{row['group']}, depth {row['depth']}, width {row['width']}, rate {row['lr']}{chosen}")
            print(f"  {'in the printed units':<22}{'ours':>8}{'print':>8}")
            for score in SCORES:
                print(f"  {score:<22}{row[score]:>8.3f}{row[f'{score}_printed']:>8.3f}")


@contextlib.contextmanager
def kernel_log(path: Path) -> Iterator[TextIO]:
    "Send standard error to `path`, and yield the real one. An interrupted kernel prints its internals there."
    with os.fdopen(os.dup(2), "w") as terminal, path.open("w") as log:
        os.dup2(log.fileno(), 2)
        try:
            yield terminal
        finally:
            os.dup2(terminal.fileno(), 2)


def execute(study: str, output: Path, parameters: dict[str, object]) -> None:
    "Run a study's notebook, and keep the executed copy."
    notebook = ROOT / "nbs" / "experiments" / f"{study}.ipynb"
    if unknown := set(parameters) - set(papermill.inspect_notebook(notebook)):  # papermill would only warn.
        raise FlatspeedError(f"{notebook} has no parameter {unknown.pop()!r}. Restore its `parameters` cell and tag.")
    try:
        with kernel_log(output.with_suffix(".log")) as terminal:
            options = {"kernel_name": "python3", "progress_bar": False, "stderr_file": terminal, "cwd": ROOT}
            executed = papermill.execute_notebook(notebook, output, parameters, **options)
    except papermill.PapermillExecutionError as error:
        if error.ename in ("FlatspeedError", "StoreError", "Damaged"):
            raise FlatspeedError(error.evalue) from error
        raise
    if any(cell.cell_type == "code" and cell.metadata.papermill.status != "completed" for cell in executed.cells):
        raise KeyboardInterrupt  # papermill swallows Ctrl-C.


def train(asked: argparse.Namespace, out: Path, results: Results) -> None:
    "Run the groups that were asked for, in order, until the time is up."
    deadline = None if asked.hours is None else STARTED + 3600 * real("HOURS", asked.hours, above=0)
    groups = chosen_groups(asked.scale, asked.group)
    if not asked.scheduler:  # A cluster's devices are not known here.
        announce(asked.scale, groups)
    (out / "notebooks").mkdir(parents=True, exist_ok=True)
    shared = {"scale": asked.scale, "store": str(Path(asked.store).resolve()), "results": str(results.folder)}
    for number, (study, group) in enumerate(groups, 1):
        hours = None if deadline is None else (deadline - time.monotonic() - RESERVE) / 3600
        if hours is not None and hours <= 0:
            print(f"No time is left for {', '.join(name for _, name in groups[number - 1 :])}. Run it again to go on.")
            return
        print(f"[{number}/{len(groups)}] {group}", flush=True)
        parameters = shared | {"group": group, "scheduler": asked.scheduler or None, "hours": hours}
        execute(study, out / "notebooks" / f"{group}.ipynb", parameters)
        if group in flatness.ON_REQUEST:
            show_rows(results, group)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["paper", "report", "publish"])
    for option, default in {"scale": "demo", "group": "", "store": "runs", "scheduler": ""}.items():
        parser.add_argument(f"--{option}", default=default)
    parser.add_argument("--hours", type=float)
    asked = parser.parse_args()
    scale = choose("scale", asked.scale, SCALES)
    out, kept = ROOT / "paper" / "build" / scale, ROOT / "paper" / "results" / scale
    results, headline = (
        Results(kept if asked.action == "report" else out / "results"),
        (asked.action, scale) == ("report", "laptop"),
    )
    if asked.action == "paper":
        train(asked, out, results)
        if asked.hours and not results.provenance():
            print("No run was finished in the time. Run it again to go on from the last checkpoints.")
            return
    if not results.provenance():
        raise FlatspeedError(
            f"{results.folder} holds no results. Run `make paper SCALE={scale}`, then `make publish SCALE={scale}`."
        )
    if asked.action == "publish":
        Results(kept).adopt(results)
        for study in STUDIES:
            Results(kept).pack(study, "epochs")
        print(f"Copied the results to {kept.relative_to(ROOT)}.")
    else:
        pdf = build(results, scale, out, ROOT / "paper", full=Results(kept.with_name("full")) if headline else None)
        print(f"Wrote {pdf.relative_to(ROOT)}.")
    if headline:  # What the README shows and links to.
        shutil.copy(out / "paper.pdf", ROOT / "paper" / "paper.pdf")
        shutil.copy(out / "figures" / "flatness-gap.svg", ROOT / "docs" / "measures-against-gap.svg")


if __name__ == "__main__":
    try:
        main()
    except FlatspeedError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print("Stopped. Run the same command again to go on from the last checkpoints.", file=sys.stderr)
        sys.exit(130)
