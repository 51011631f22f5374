"""`compare` against SciPy, by simulation, and on awkward tables."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import flatspeed as fs

RUN_SPREAD = np.sqrt(0.5 + 0.5 / 10)  # Of the mean of ten checkpoints that correlate at 0.5.


def table(**sides):
    rows = [(name, seed, value) for name, values in sides.items() for seed, value in enumerate(values)]
    return pd.DataFrame(rows, columns=["optimizer", "seed", "score"])


def trials(count, shifts, seeds, **options):
    "`compare` on `count` simulated experiments, with ten correlated checkpoints a run."
    rng = np.random.default_rng(0)
    draws = (rng.normal(size=(count, seeds, 1)) + rng.normal(size=(count, seeds, 10)) for _ in shifts)
    scores = np.array([0.5**0.5 * draw + shift * RUN_SPREAD for draw, shift in zip(draws, shifts, strict=True)])
    index = pd.MultiIndex.from_product(map(range, scores.shape), names=["optimizer", "trial", "seed", "checkpoint"])
    results = pd.DataFrame({"score": scores.ravel()}, index).reset_index()
    return fs.compare(results, metric="score", within="trial", **options)


@pytest.mark.parametrize("paired", [True, False])
def test_false_alarms_stay_near_five_percent(paired):
    found = trials(600, shifts=[0, 0], seeds=5, paired=paired)
    assert 0.025 < (found.verdict != "undecided").mean() < 0.075
    assert 0.925 < ((found.low < 0) & (found.high > 0)).mean() < 0.975


def test_holm_holds_the_whole_family():
    families = trials(200, shifts=[0] * 4, seeds=6).groupby("trial")
    assert (families.p_adjusted.min() < 0.05).mean() < 0.08 < 0.15 < (families.p.min() < 0.05).mean()


def test_a_shift_of_two_and_a_half_deviations_is_found():
    assert (trials(200, shifts=[2.5, 0], seeds=8).verdict == "a higher").mean() >= 0.85


def test_equivalence_is_found_when_true_and_rarely_at_the_margin():
    margin = 2.5 * RUN_SPREAD
    assert (trials(100, shifts=[0, 0], seeds=8, margin=margin).verdict == "equivalent").mean() > 0.9
    assert (trials(400, shifts=[2.5, 0], seeds=8, margin=margin).verdict == "equivalent").mean() < 0.08


def test_every_p_value_is_scipys():
    a, b = np.random.default_rng(0).normal(size=(2, 6, 3))
    results = pd.concat([table(a=a[:, k], b=b[:, k]) for k in range(3)]).sample(frac=1, random_state=0)
    found = fs.compare(results, metric="score", baseline="b", confidence=0.9).iloc[0]
    on_runs = stats.ttest_rel(a.mean(axis=1), b.mean(axis=1))
    assert (found.p, found.low, found.high) == pytest.approx((on_runs.pvalue, *on_runs.confidence_interval(0.9)))
    assert (found.n_a, found.paired, found.note) == (6, True, "36 rows were averaged into 12 runs")


def test_seeds_that_do_not_match_get_welchs_test():
    a, b = np.random.default_rng(0).normal(size=(2, 7))
    results = table(a=a, b=3 * b[:5]).assign(seed=range(12))
    welch = stats.ttest_ind(a, 3 * b[:5], equal_var=False)
    for found in (fs.compare(results, metric="score"), fs.compare(results, metric="score", unit=None)):
        assert (found.p[0], found.low[0]) == pytest.approx((welch.pvalue, welch.confidence_interval().low))
        assert not found.paired[0]
    assert "Welch" in fs.compare(results, metric="score").note[0]


def test_a_diverged_run_is_counted_and_loses_its_partner():
    a, b = np.random.default_rng(0).normal(size=(2, 6))
    found = fs.compare(table(a=[np.nan, *a[1:]], b=b), metric="score").iloc[0]
    assert (found.n_a, found.n_b, found.lost_a, found.lost_b, found.left_out) == (5, 5, 1, 0, 1)
    assert found.difference == pytest.approx(np.mean((a - b)[1:]))


@pytest.mark.parametrize("paired", [True, False])
@pytest.mark.parametrize(
    ("metric", "lost", "verdict"),
    [
        ("accuracy", range(6), "undecided"),  # The side that seems better lost runs.
        ("accuracy", range(10, 16), "a higher"),
        ("test_loss", range(6), "a higher"),
        ("test_loss", range(10, 16), "undecided"),
        ("quality", range(6), "undecided"),  # The name does not say which end is the worst.
        ("quality", range(10, 16), "undecided"),
    ],
)
def test_a_lost_run_never_helps_its_side(metric, lost, verdict, paired):
    a, b = np.random.default_rng(0).normal([[0.92], [0.9]], 0.002, size=(2, 10))
    runs = table(a=a, b=b).rename(columns={"score": metric})
    runs.loc[list(lost), metric] = np.nan
    assert fs.compare(runs, metric=metric, paired=paired).verdict[0] == verdict


def test_lost_runs_that_change_nothing_and_those_that_spoil_an_equivalence():
    a, b = np.random.default_rng(0).normal([[0.92], [0.9]], 0.002, size=(2, 30))
    assert fs.compare(table(a=[np.nan, *a[1:]], b=b), metric="score").verdict[0] == "a higher"
    fine, hot = table(a=a[:5], b=b[:5]).assign(lr=0.1), table(a=[np.nan] * 5, b=[np.nan] * 5).assign(lr=9)
    assert fs.compare(pd.concat([fine, hot]), metric="score").p[0] == fs.compare(fine, metric="score").p[0]
    assert fs.compare(table(a=a[:10], b=b[:10]), metric="score", margin=0.1).verdict[0] == "equivalent"
    assert fs.compare(table(a=[*a[:4], *[np.nan] * 6], b=b[:10]), metric="score", margin=0.1).verdict[0] == "undecided"


@pytest.mark.parametrize(("a", "b"), [(1, 5), (3, 3)])
def test_too_few_runs_however_many_checkpoints(a, b):
    results = pd.concat([table(a=9 + np.arange(a), b=np.arange(b))] * 20)
    found = fs.compare(results, metric="score", margin=100).iloc[0]
    assert found.verdict == "too few runs" and np.isnan(found.p) and f"{a} against {b}" in found.note


@pytest.mark.filterwarnings("error")
def test_runs_without_spread():
    results = table(a=[0.3] * 5, b=[0.1 + 0.2] * 5, c=[0.5] * 5, dead=[np.nan] * 5)
    found = fs.compare(results, metric="score", baseline="b")
    assert found.verdict.tolist() == ["undecided", "a higher", "too few runs"] and "no spread" in found.note[0]
    assert fs.compare(results, metric="score", margin=0.01).verdict[0] == "equivalent"


def test_rounding_error_is_no_difference():
    found = fs.compare(table(a=[0.1 + 0.2] * 5, b=[0.3] * 5), metric="score")
    assert found.loc[0, ["p", "p_adjusted"]].tolist() == [1, 1]
    noisy, clean = (table(a=[value] * 5 + [0.1], b=[0.3] * 5 + [0.7]) for value in (0.1 + 0.2, 0.3))
    pd.testing.assert_frame_equal(fs.compare(noisy, metric="score"), fs.compare(clean, metric="score"))


def on_grids(**rates):
    "Identical optimizers, each at its own rates. The lower rate is worse."
    rng = np.random.default_rng(0)
    rows = [(name, lr, seed) for name, values in rates.items() for lr in values for seed in range(6)]
    runs = pd.DataFrame(rows, columns=["optimizer", "lr", "seed"])
    return runs.assign(score=0.8 + runs.lr + rng.normal(0, 0.002, len(runs)), other=rng.normal(size=len(runs)))


@pytest.mark.parametrize(("name", "unit"), [("lr", "seed"), ("eta", "seed"), ("config.Learning rate", None)])
def test_a_rate_that_only_one_side_ran_at_is_left_out(name, unit):
    runs = on_grids(a=[0.1, 0.001], b=[0.1]).rename(columns={"lr": name})
    found, shared = (fs.compare(rows, metric="score", unit=unit).iloc[0] for rows in (runs, runs[runs[name] == 0.1]))
    assert found.drop("note").equals(shared.drop("note")) and f"1 of 2 settings of {name}" in found.note


@pytest.mark.filterwarnings("error")
def test_tuned_rates_options_of_one_side_and_grids_that_never_meet():
    tuned = fs.compare(on_grids(a=[0.1], b=[0.001]), metric="score").iloc[0]
    assert (tuned.verdict, tuned.note) == ("a higher", "the sides also differ in lr")
    apart = on_grids(a=[0.1, 0.2], b=[0.001, 0.002])
    found = fs.compare(apart, metric="score").iloc[0]
    assert (
        found.verdict == "no shared setting" and np.isnan([found.p, found.difference]).all() and "`given`" in found.note
    )
    assert fs.compare(apart, metric="score", given=[]).verdict[0] == "a higher"
    runs = on_grids(sam=[0.1, 0.001], sgd=[0.1])
    runs["rho"] = runs.pop("lr").where(runs.optimizer == "sam")
    found = fs.compare(runs, metric="score", baseline="sgd").set_index("a").verdict
    assert found.to_dict() == {"sam (rho=0.1)": "undecided", "sam (rho=0.001)": "b higher"}


def test_unpaired_seeds_on_a_grid_lose_no_power_to_the_settings():
    runs = on_grids(a=[0.1, 0.001], b=[0.1, 0.001])
    per_seed = runs.groupby(["optimizer", "seed"]).score.mean()
    welch = stats.ttest_ind(per_seed["a"], per_seed["b"], equal_var=False)
    assert fs.compare(runs, metric="score", paired=False).p[0] == pytest.approx(welch.pvalue)
    own = fs.compare(runs.assign(seed=range(24)), metric="score").iloc[0]
    assert own.difference == pytest.approx(per_seed["a"].mean() - per_seed["b"].mean()) and own.high - own.low < 0.005
    single = on_grids(a=np.arange(5) / 50, b=np.arange(5) / 50).query("seed == 0").drop(columns="seed")
    found = fs.compare(single, metric="score", unit=None).iloc[0]
    assert found.unit == "setting" and found.p == pytest.approx(
        stats.ttest_rel(single.score[:5], single.score[5:]).pvalue
    )


def test_groups_keep_one_orientation_and_a_lonely_one_is_named():
    both = table(x=[1, 2, 3, 5], y=[0, 0, 0, 0])
    results = pd.concat([both.assign(task="one"), both[::-1].assign(task="two"), both[:4].assign(task="three")])
    with pytest.warns(fs.FlatspeedWarning, match="task = three"):
        found = fs.compare(results, metric="score", within="task")
    assert found[["task", "a", "difference"]].to_numpy().tolist() == [["one", "x", 2.75], ["two", "x", 2.75]]


def test_a_numeric_baseline_may_be_spelt(tmp_path):
    results = table(a=[1, 2, 3, 5], b=[0] * 4).assign(lr=[0.1] * 4 + [1.0] * 4)
    results.to_csv(tmp_path / "results.csv", index=False)
    for baseline in (1, "1.0"):
        assert fs.compare(tmp_path / "results.csv", metric="Score", by="lr", baseline=baseline).a.tolist() == [0.1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "scores"}, "Did you mean 'score'"),
        ({"unit": "run"}, "None if each row is a run"),
        ({"by": "seed"}, "both"),
        ({"by": "task"}, "fewer than two"),
        ({"by": "name"}, "at most 200"),
        ({"margin": -1}, "margin must be above 0"),
        ({"baseline": "sdg"}, "sgd, sam"),
    ],
)
def test_bad_input_gets_one_line(options, message):
    results = table(sgd=range(150), sam=range(150)).assign(task="one", name=range(300))
    with pytest.raises(fs.FlatspeedError, match=message) as caught:
        fs.compare(results, **{"metric": "score"} | options)
    assert "\n" not in str(caught.value)
