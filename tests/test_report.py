"""The paper's build, on made-up results in which the right verdicts are known."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import typst
from scipy import stats

from flatspeed import FlatspeedError, published
from flatspeed.report.assemble import build, typeset
from flatspeed.report.flatness import claims
from flatspeed.report.flatness.evidence import our_runs, saved_runs
from flatspeed.report.sheet import Sheet
from flatspeed.report.sources import PRINTED
from flatspeed.studies import flatness
from flatspeed.studies.results import Results

MANUSCRIPT = Path(__file__).parent.parent / "paper"
HOSTILE = ["=1+1", "a_b & c", "#x", "$y$", "_x", '#panic("run")', "@ref <label> // *b*"]


def made_up(specs, *, sign=1):
    "Runs whose gap rises (`sign` = 1) or falls with their slowness, and whose flatness is noise."
    rng = np.random.default_rng(0)
    runs = pd.DataFrame([vars(spec) for spec in specs]).drop(
        columns=["model_options", "data_options", "optimizer_options"]
    )
    slowness = runs.groupby(["lr", "depth", "width"]).ngroup().rank(pct=True)
    noise = {name: rng.uniform(0.1, 0.9, len(runs)) for name in ("value_sensitivity", "loss_sensitivity", "sotl_e")}
    gap = 0.2 + sign * 0.1 * slowness + rng.normal(0, 0.004, len(runs))
    return runs.assign(
        key=[f"{spec.model}-{spec.optimizer}-{spec.augment}-{spec.views}-{n}" for n, spec in enumerate(specs)],
        status="converged",
        note="",
        epochs_run=20,
        parameters=1234,
        sotl=10 * slowness,
        tse_ema=5 * slowness,
        pac_bayes_sharpness=rng.uniform(100, 900, len(runs)),
        relative_sharpness=rng.uniform(100, 900, len(runs)),
        train_accuracy=1.0,
        test_accuracy=1 - gap,
        test_error=gap,
        gen_gap=gap,
        gen_gap_single_view=gap / 2,
        **noise,
    )


def save(results, group, runs):
    epochs = runs[["key", "sotl"]].merge(pd.DataFrame({"epoch": range(1, 21)}), how="cross")
    epochs["train_loss"] = epochs.pop("sotl") / epochs["epoch"]
    epochs["train_error"] = 0.5 / epochs["epoch"]
    noise = runs[["key"]][:2].merge(
        pd.DataFrame({"std": [0.01, 0.1], "error": [0.0, 0.5], "error_se": 0.01}), how="cross"
    )
    record = {"commit": "#x", "versions": {"torch": "2.14"}, "hardware": "a_b & c", "hours": 0.5}
    results.save("flatness", group, record, runs=runs, epochs=epochs, noise=noise)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    "Study 1 from two groups and two full-size rows, with a run that diverged and one that did not fit its data."
    folder = tmp_path_factory.mktemp("report")
    results = Results(folder / "demo")
    save(results, "control", made_up(flatness.specs("demo", "control") + flatness.specs("demo", "seeds")))
    runs = made_up(flatness.specs("demo", "logit_averaging"))
    runs.loc[0, ["status", "sotl", "tse_ema", "pac_bayes_sharpness"]] = ["diverged", np.nan, np.nan, np.nan]
    runs.loc[1, ["status", "train_accuracy", "pac_bayes_sharpness"]] = ["budget", 0.8, np.nan]
    save(results, "logit_averaging", runs)
    row = made_up([flatness.specs("full", "control")[0].replace(depth=2, width=8, lr=0.01)])
    save(results, "rows", row.assign(published_group="control", sotl=20.0))
    results.save("rows", "row_mlp", {}, runs=row.assign(key="mlp", published_group="mlp", width=16))
    full = Results(folder / "full")
    mlps = made_up(flatness.planned("full", "mlp")).drop(columns="test_accuracy")
    mlps = mlps.merge(published("runs").query("group == 'mlp'")[[*flatness.GRID, "test_accuracy"]])
    save(full, "mlp", mlps.assign(test_accuracy=mlps.test_accuracy + 0.005 + 0.002 * (mlps.seed > 0)))
    save(full, "mlp_1000", made_up(flatness.specs("full", "mlp_1000")[:9], sign=-1))
    pdf = build(results, "demo", folder / "out", MANUSCRIPT, chapters=["flatness"], full=full)
    return results, pdf, json.loads((folder / "out/sheet.json").read_text("utf-8"))


def test_the_pdf_is_small_and_every_table_has_its_files_and_source(built):
    _, pdf, sheet = built
    assert pdf.read_bytes().startswith(b"%PDF") and pdf.stat().st_size < 3e6
    for name, item in sheet["items"].items():
        assert item["source"].startswith("Source")
        if item["kind"] == "table":
            assert (pdf.parent / f"tables/{name}.tex").read_text("utf-8").isascii(), name
            assert len(pd.read_csv(pdf.parent / f"tables/{name}.csv")) == len(item["rows"])


def test_the_three_sources_keep_their_own_columns(built):
    results, pdf, _ = built
    table = pd.read_csv(pdf.parent / "tables/flatness-tau.csv").set_index(["Group", "Measure"])
    control = results.read("flatness").query("group == 'control' and seed == 0")
    expected = [0.640, 0.649, stats.kendalltau(control["sotl"], control["gen_gap"]).statistic]
    found = table.loc[("Control", "SOTL"), ["Printed: τ, gap", "Recomputed: τ, gap", "Here: τ, gap"]]
    assert found.tolist() == pytest.approx(expected, abs=5e-4)
    assert table.loc[("Control", "Ceiling (two seeds)"), "Here: τ, gap"] > 0.5
    assert table.xs("SGLD")["Here: τ, gap"].isna().all()


def test_what_went_wrong_or_was_not_run_is_counted(built):
    facts = built[2]["facts"]
    assert [facts["flatness-counts"][name] for name in ("diverged", "cut off", "unfinished")] == [1, 1, 1]
    assert [(case["measure"], case["runs"]) for case in facts["flatness-undefined"]] == [("PAC-Bayes sharpness", 1)]
    assert facts["flatness-missing"] == "Augmentation, SGLD, MLP and ResNet"
    assert facts["flatness-findings"]["sgld-gap"]["Here"]["verdict"] == "not run"
    index = {row["original"]: row for row in facts["index"] if row["paper"] == 1}
    assert index["Table 4"]["ours"] == ["flatness-runs-control"] and "not run" in index["Table 5"]["note"]


def test_full_size_runs_stand_beside_the_printed_rows(built):
    rows, targets, ladder = (
        pd.read_csv(built[1].parent / f"tables/flatness-{name}.csv") for name in ("rows", "targets", "ladder")
    )
    assert rows["Group"].tolist() == ["Control", "MLP (c)"]
    assert rows["Accuracy: Print"].tolist() == pytest.approx([0.7133, 0.5071])
    assert targets.loc[0, ["Rows", "Here", "Outcome"]].tolist() == [42, pytest.approx(0.5), "met"]
    assert targets.loc[1, "Outcome"] == "missed"
    seeds = built[2]["facts"]["flatness-full-seeds"]
    assert (seeds["runs"], seeds["seeds-accuracy"], seeds["print-accuracy"]) == (10, "0.2", "0.7")
    assert ladder["Runs"].tolist() == [9, 45, 45] and np.sign(ladder["τ: speed, gap"]).tolist() == [-1, 1, 1]


@pytest.mark.parametrize(("sign", "verdict"), [(1, "supported"), (-1, "contradicted"), (0, "undecided")])
def test_verdicts_follow_the_runs(sign, verdict, tmp_path):
    results = Results(tmp_path / "laptop")
    save(results, "control", made_up(flatness.specs("laptop", "control"), sign=sign))
    ours = our_runs(saved_runs(results, "laptop"), "laptop")
    found = {claim.name: claim.judge(ours).verdict for claim in claims.claims()}
    assert found["speed"] == verdict and found["flat"] == "undecided" and found["broken"] == "not run"
    assert sign != 1 or found["explains"] == "contradicted"


def test_a_run_that_is_not_the_studys_stops_the_build(tmp_path):
    results = Results(tmp_path / "demo")
    save(results, "sgld", made_up(flatness.specs("demo", "sgld")).replace({"lr": {0.01: 0.02}}))
    with pytest.raises(FlatspeedError, match="4 of the 12 saved runs .* GROUP=sgld"):
        build(results, "demo", tmp_path / "out", MANUSCRIPT, chapters=["flatness"])


@pytest.mark.parametrize("done", [{"control": 1, "sgld": 3}, {"control": 9}])
def test_groups_that_are_partly_done_are_reported_as_such(done, tmp_path):
    results = Results(tmp_path / "full")
    for group, count in done.items():
        save(results, group, made_up(flatness.specs("full", group)[:count]))
    build(results, "full", tmp_path / "out", MANUSCRIPT, chapters=["flatness"])
    facts = json.loads((tmp_path / "out/sheet.json").read_text("utf-8"))["facts"]
    assert f"Control ({done['control']} of 45 runs)" in facts["flatness-partial"]


def test_the_whole_paper_builds_from_no_results_and_claims_nothing(tmp_path):
    stale = tmp_path / "out/tables/old.csv"
    stale.parent.mkdir(parents=True)
    stale.touch()
    assert build(Results(tmp_path / "full"), "full", tmp_path / "out", MANUSCRIPT).exists() and not stale.exists()
    sheet = json.loads((tmp_path / "out/sheet.json").read_text("utf-8"))
    assert {claim["verdict"] for claim in sheet["claims"] if claim["paper"] == 1} == {"not run"}
    assert not any("measured here" in item["source"] for item in sheet["items"].values())


def manuscript(folder, body):
    shutil.copy(MANUSCRIPT / "sheet.typ", folder)
    (folder / "main.typ").write_text(f'#import "sheet.typ": *\n{body}', "utf-8")
    return folder


def test_hostile_names_stay_text(tmp_path):
    sheet = Sheet(tmp_path / "out", "demo")
    sheet.table("names", pd.DataFrame({"$run$": HOSTILE}), caption=" ".join(HOSTILE), source=PRINTED)
    typeset(sheet, manuscript(tmp_path, '#show table.cell: it => [#it#metadata(it.body)<cell>]\n#tab("names")'))
    cells = json.loads(typst.query(str(sheet.out / "main.typ"), "<cell>", field="value"))
    assert [cell["text"] for cell in cells if cell["func"] == "text"] == HOSTILE
    assert "\n'=1+1\n" in (sheet.out / "tables/names.csv").read_text("utf-8")
    assert all(text in (sheet.out / "tables/names.tex").read_text("utf-8") for text in (r"a\_b \& c", r"\#x", r"\$y\$"))


@pytest.mark.parametrize(
    ("body", "message"), [("#check-all-placed", "must place left-out"), ('#fact("tau")', "no chapter computed")]
)
def test_the_manuscript_cannot_drop_a_result_or_invent_one(body, message, tmp_path):
    sheet = Sheet(tmp_path / "out", "demo")
    sheet.table("left-out", pd.DataFrame({"x": [1]}), caption="A table.", source=PRINTED)
    with pytest.raises(FlatspeedError, match=message):
        typeset(sheet, manuscript(tmp_path, body))
    assert not (sheet.out / "paper.pdf").exists()


def test_the_committed_results_are_the_whole_of_the_first_study():
    results = Results(MANUSCRIPT / "results" / "laptop")
    runs = saved_runs(results, "laptop")  # Refuses runs whose settings are not the study's.
    assert runs.groupby("seed").size().to_dict() == {0: 270, 1: 45, 2: 45}
    main = runs[runs["seed"] == 0].set_index("key")
    losses = results.read("flatness", "epochs").groupby("key")["train_loss"]
    assert losses.size().to_dict() == main["epochs_run"].to_dict()
    speeds = main.loc[main["status"] != "diverged", "sotl"]
    np.testing.assert_allclose(losses.sum()[speeds.index], speeds, rtol=1e-5)
