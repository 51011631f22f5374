"""The shipped tables are whole, and hold the counts that the errata state."""

import numpy as np
import pytest
from scipy import stats

import flatspeed as fs

SIZES = {"runs": 270, "statistics": 13, "accuracies": 6, "distributions": 100, "p_values": 272, "populations": 224}


def erratum(where):
    return " ".join(fs.published("errata").query("where == @where").erratum)


@pytest.mark.parametrize("name", SIZES)
def test_a_table_is_whole_and_credited(name):
    table = fs.published(name)
    assert len(table) == SIZES[name] and not table.duplicated().any()
    assert table.drop(columns="tau_tse_ema", errors="ignore").notna().all(axis=None)
    assert ("Jiang" if name in ("runs", "statistics", "accuracies") else "Inan") in table.attrs["credit"]
    for column in {"test_accuracy", "gen_gap", "share", "p", "mean", "std"} & set(table.columns):
        assert table[column].between(0, 1).all()


def test_each_group_is_the_full_grid():
    for _, group in fs.published("runs").groupby("group"):
        assert group[["lr", "width", "depth"]].nunique().tolist() == [5, 3, 3]
        assert len(group.drop_duplicates(["lr", "width", "depth"])) == 45


def test_changing_a_table_does_not_change_the_next():
    table = fs.published("runs")
    table.loc[0, "gen_gap"] = 9.0
    assert fs.published("runs").gen_gap[0] == 0.242


def test_the_rows_give_back_the_printed_statistics():
    printed = fs.published("statistics").set_index(["group", "measure"])
    found = fs.correlate(fs.published("runs"), by="group", given=["depth", "width", "lr"], convention="paper")
    found = found.set_index(["group", "measure"]).loc[printed.index]
    assert (found.tau - printed.tau).abs().max() < 0.06  # Rounding to three decimals makes ties.
    assert np.abs(found[["ncmi_min", "ncmi_mean"]] - printed[["ncmi_min", "ncmi_mean"]]).mean(axis=None) < 0.0165


def test_the_counts_in_the_errata():
    runs, p = fs.published("runs"), fs.published("p_values").p
    means = fs.published("populations").pivot(index=["table", "task", "model"], columns="population", values="mean")
    assert f"all {(runs.tse_ema > runs.sotl).sum()} rows" in erratum("Tables 4-9")
    assert f"{(p < 0.05).sum()} of the {len(p)}" in erratum("Tables 6-18")
    assert f"{(means.SetB < means.SetA).sum()} of the {len(means)}" in erratum("Tables 19-26")


def test_a_printed_p_value_that_its_means_rule_out():
    cell = "optimizer == 'sgd' and model == 'resnet32' and task == 'cifar10'"
    (mean_a, std_a), (mean_b, std_b) = fs.published("populations").query(cell)[["mean", "std"]].to_numpy()
    assert fs.published("p_values").query(cell).p.item() == 0.1164
    assert stats.ttest_ind_from_stats(mean_a, std_a, 50, mean_b, std_b, 50).pvalue < 1e-20
