"""`correlate` against `mbe-eval`, on thirty seeds of the first paper's grid."""

from itertools import product

import numpy as np
import pandas as pd
from row import NotMeasured, Row

import flatspeed as fs

GRID = {"lr": [0.001, 0.0016, 0.003, 0.006, 0.01], "width": [8, 12, 16], "depth": [2, 3, 4]}


def invented_runs(seeds: int) -> pd.DataFrame:
    runs = pd.DataFrame(product(*GRID.values(), range(seeds)), columns=[*GRID, "seed"])
    noise = np.random.default_rng(0).normal(size=(2, len(runs)))
    runs["gen_gap"] = 0.3 - 4 * runs.lr - 0.001 * runs.width - 0.005 * runs.depth + 0.005 * noise[0]
    runs["sotl"] = np.exp(20 * runs.gen_gap + 0.2 * noise[1])
    return runs


def correlate() -> Row:
    try:
        from mbe_eval.comparators import granulated_kendall, jiang_normalized_cmi, kendall_rank_correlation
    except ImportError as error:
        raise NotMeasured("mbe-eval is not installed") from error
    runs, given = invented_runs(seeds=30), list(GRID)

    def baseline() -> list[float]:
        tau = kendall_rank_correlation(runs.sotl, runs.gen_gap)
        granulated, _ = granulated_kendall(runs, "sotl", "gen_gap", given)
        smallest, by_set = jiang_normalized_cmi(runs, "sotl", "gen_gap", given)
        return [tau, granulated, smallest, by_set.normalized_cmi.mean()]

    def flatspeed() -> list[float]:
        table = fs.correlate(runs, measures="sotl", given=given)
        return table.loc[0, ["tau", "granulated_tau", "ncmi_min", "ncmi_mean"]].tolist()

    def agree(theirs: list[float], ours: list[float]) -> None:
        np.testing.assert_allclose(ours, theirs, rtol=1e-9)

    note = "Tau, granulated tau and NCMI of one measure on 1,350 runs. flatspeed adds intervals and the sign error"
    return Row(baseline, flatspeed, agree, target=50, note=note, repeats=2)


ROWS = {"correlate": correlate}
