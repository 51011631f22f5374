"""Rebuild the paper: `make paper`, `make report` and `make publish` call this."""

import argparse
import contextlib
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import papermill

from flatspeed.cli.sweeps import duration
from flatspeed.core.errors import FlatspeedError, choose
from flatspeed.report.assemble import build
from flatspeed.runner.cluster import cores
from flatspeed.studies import flatness, functions, optimizers
from flatspeed.studies.results import SCALES, Results

ROOT = Path(__file__).resolve().parent.parent
STUDIES = {"flatness": flatness, "functions": functions, "optimizers": optimizers}


def chosen_groups(scale: str, names: str) -> list[tuple[str, str]]:
    "(study, group) for each of `names`, which are between commas; by default for all but those trained on request."
    owners = {group: name for name, study in STUDIES.items() for group in study.groups(scale)}
    wanted = [name.strip() for name in names.split(",")] if names else list(owners)
    owners |= dict.fromkeys(flatness.ON_REQUEST, "flatness")
    return [(owners[choose(f"{scale} group", group, owners)], group) for group in wanted]


def announce(scale: str, groups: list[tuple[str, str]]) -> None:
    plans = {group: STUDIES[study].plan(scale, group) for study, group in groups}
    runs, seconds = (sum(column) for column in zip(*plans.values(), strict=True))
    print(f"{scale}: {runs:,} runs, about {duration(seconds / cores())} on {cores()} cores, less whatever is cached.")
    for group, (runs, seconds) in plans.items():
        print(f"  {group:<16}{runs:>6,} runs   about {duration(seconds / cores())}", flush=True)


@contextlib.contextmanager
def kernel_log(path: Path) -> Iterator[TextIO]:
    "Send standard error to `path`, and yield the real one. An interrupted kernel prints its internals there."
    with os.fdopen(os.dup(2), "w") as terminal, path.open("w") as log:
        os.dup2(log.fileno(), 2)
        try:
            yield terminal
        finally:
            os.dup2(terminal.fileno(), 2)


def execute(study: str, output: Path, parameters: dict[str, str | None]) -> None:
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["paper", "report", "publish"])
    for option, default in {"scale": "demo", "group": "", "store": "runs", "scheduler": ""}.items():
        parser.add_argument(f"--{option}", default=default)
    asked = parser.parse_args()
    scale = choose("scale", asked.scale, SCALES)
    out, kept = ROOT / "paper" / "build" / scale, ROOT / "paper" / "results" / scale
    results = Results(kept if asked.action == "report" else out / "results")
    if asked.action == "paper":
        groups = chosen_groups(scale, asked.group)
        announce(scale, groups)
        (out / "notebooks").mkdir(parents=True, exist_ok=True)
        shared = {"scale": scale, "store": str(Path(asked.store).resolve()), "results": str(results.folder)}
        for number, (study, group) in enumerate(groups, 1):
            print(f"[{number}/{len(groups)}] {group}", flush=True)
            execute(
                study,
                out / "notebooks" / f"{group}.ipynb",
                shared | {"group": group, "scheduler": asked.scheduler or None},
            )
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
        print(f"Wrote {build(results, scale, out, ROOT / 'paper').relative_to(ROOT)}.")
    if (asked.action, scale) == ("report", "laptop"):  # What the README shows and links to.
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
