"""The paper's build: on the committed results, and on made-up ones in which the right verdicts are known."""

import contextlib
import io
import json
import re
import shutil
import subprocess
import sys
import tomllib
from dataclasses import replace

import manuscript
import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import typst
from execnb.nbio import read_nb
from filelock import FileLock
from manuscript import CHAPTERS, ROOT, typeset
from scipy import stats
from test_study_optimizers import invented

from flatspeed import FlatspeedError, published
from flatspeed.landscapes.explore import end_points
from flatspeed.studies import flatness
from flatspeed.studies.chapter import Chapter, NotRun
from flatspeed.studies.evidence import networks, trajectories
from flatspeed.studies.experiment import spec_id
from flatspeed.studies.optimizers_tasks import benchmarks
from flatspeed.studies.results import Results

COMMITTED = {scale: ROOT / "paper/results" / scale for scale in ("laptop", "full")}
HOSTILE = ["=1+1", "a_b & c", "#x", "$y$", "_x", '#panic("run")', "@ref <label> // *b*"]


@pytest.fixture(scope="module")
def out(tmp_path_factory, worker_id):
    "What `make report` builds. The workers share it."
    top = tmp_path_factory.getbasetemp()
    folder = (top if worker_id == "master" else top.parent) / "paper"
    with FileLock(folder.with_suffix(".lock")):
        if not (folder / "paper.pdf").exists():
            manuscript.build(folder)
    return folder


def table(out, name, *keys):
    return pd.read_csv(out / f"tables/{name}.csv").set_index(list(keys))


def printed_text(notebook):
    outputs = [output for cell in read_nb(notebook).cells for output in cell.get("outputs", [])]
    return ["".join(output["data"]["text/plain"]) for output in outputs if "data" in output]


def test_the_readme_and_the_notebooks_show_the_committed_results(out):
    assert manuscript.readme(out) == (ROOT / "README.md").read_text("utf-8"), "Run `make report`."
    for name in CHAPTERS:
        fresh = printed_text(out / f"notebooks/paper/{name}.ipynb")
        assert fresh and printed_text(ROOT / f"nbs/paper/{name}.ipynb") == fresh, f"{name}: run `make report`."
    assert {path.stem for path in ROOT.glob("nbs/paper/*.ipynb")} == set(CHAPTERS)


def test_the_tables_agree_with_obvious_computations(out):
    control = published("runs").query("group == 'control'")
    within = np.mean([stats.kendalltau(own.tse_ema, own.gen_gap).statistic for _, own in control.groupby("lr")])
    row = table(out, "links", "Link", "Source", "Group").loc[("Speed and gap", "Printed", "Control")]
    assert row["τ at one rate"] == pytest.approx(within)
    precision = np.linalg.inv(control[["tse_ema", "gen_gap", *flatness.GRID]].corr("spearman"))
    partial = -precision[0, 1] / np.sqrt(precision[0, 0] * precision[1, 1])
    assert row["ρ with rate and size fixed"] == pytest.approx(partial)
    row = table(out, "statistics", "Group", "Measure").loc[("Control", "SOTL")]
    assert row[["Printed: τ, gap", "From its rows: τ, gap"]].tolist() == pytest.approx([0.640, 0.649], abs=5e-4)
    ends = table(out, "distributions", "Function", "Optimizer")
    assert [ends.loc[("Beale", "GD"), "Printed: GM"], ends.loc[("Rastrigin", "GD"), "Printed: LM"]] == [66, 5.2]
    row = ends.loc[("Beale", "NiM")]
    again = end_points("beale", "nim", radius=row["Strength"])
    expected = [100 * (again["basin"] == "GM").mean(), 100 * again["unsettled"].mean()]
    assert row[["Our basins: GM", "Unsettled"]].tolist() == pytest.approx(expected, abs=1)


def test_the_index_has_every_original_and_names_only_files_that_exist(out):
    index = table(out, "index", "Paper", "Original")
    spans = {(1, "Table"): (1, 10), (2, "Table"): (5, 27), (2, "Figure"): (10, 27)}
    assert list(index.index) == [(paper, f"{kind} {n}") for (paper, kind), ends in spans.items() for n in range(*ends)]
    files = index["Our counterpart"][index["Our counterpart"] != "not run"]
    assert files.is_unique and len(files) and all((out / file).exists() for file in files)
    assert all((ROOT / f"nbs/paper/{name}.ipynb").exists() for name in index["Notebook"])


def test_the_main_text_has_at_most_ten_pages_and_none_of_our_private_words(out):
    last = typst.query(str(out / "main.typ"), "<last-page>", field="value", one=True, ignore_system_fonts=True)
    assert json.loads(last) <= 10
    text = " ".join(path.read_text("utf-8") for path in [*out.glob("*.typ"), out / "saved.json"])
    assert re.findall(r"\b(?:doses?|twins?|races?|rungs?|ladders?)\b", text, re.IGNORECASE) == []


def test_the_paper_extra_installs_what_make_paper_imports():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    declared = {
        re.match(r"\w+", each)[0] for each in project["dependencies"] + project["optional-dependencies"]["paper"]
    }
    sources = [(ROOT / "tools" / name).read_text("utf-8") for name in ("paper.py", "manuscript.py")]
    for path in [*ROOT.glob("nbs/paper/*.ipynb"), *ROOT.glob("nbs/experiments/*.ipynb")]:
        sources += [cell.source for cell in read_nb(path).cells if cell.cell_type == "code"]
    imported = set(re.findall(r"^ *(?:import|from) (\w+)", "\n".join(sources), re.MULTILINE))
    assert imported - declared - sys.stdlib_module_names == {"manuscript", "IPython"}  # ipykernel requires IPython.


def test_every_reference_is_cited():
    text = " ".join(path.read_text("utf-8") for path in ROOT.glob("paper/text/*.typ"))
    keys = re.findall(r"^@\w+\{(\w+),", (ROOT / "paper/text/references.bib").read_text("utf-8"), re.MULTILINE)
    assert keys and [key for key in keys if not re.search(rf"[@<]{key}\b", text)] == []


def test_no_page_is_half_empty(out):
    pages = typst.compile(str(out / "main.typ"), format="png", ppi=12, ignore_system_fonts=True)
    inked = [(plt.imread(io.BytesIO(page))[..., :3] < 0.98).any(axis=(1, 2)).mean() for page in pages[:-1]]
    assert min(inked) > 0.6, np.round(inked, 2)  # The margins take a sixth of the height.


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="TeX is not installed")
def test_the_latex_tables_fit_an_article(out, tmp_path):
    body = "\n".join(path.read_text("ascii") for path in sorted(out.glob("tables/*.tex")))
    source = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}" + f"\n{body}" + r"\end{document}"
    (tmp_path / "tables.tex").write_text(source)
    done = subprocess.run(["pdflatex", "-halt-on-error", "tables"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "Overfull" not in done.stdout and body.count("toprule") > 30, done.stdout


@pytest.mark.parametrize(
    ("chapter", "old", "new"), [("links", '"negative"', '"undecided"'), ("claims", '"fails"', '"undecided"')]
)
def test_the_build_fails_when_a_result_no_longer_fits_its_sentence(chapter, old, new, out, tmp_path):
    copy = shutil.copytree(out, tmp_path / "out")
    path = copy / f"chapters/{chapter}.json"
    path.write_text(path.read_text("utf-8").replace(old, new), "utf-8")
    with pytest.raises(FlatspeedError, match="no longer support"):
        typeset(copy, findings=True, missing=[])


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
        spec_id=[spec_id(spec, {}) for spec in specs],
        cpu_seconds=1.0,
        status="converged",
        note="",
        epochs_run=500,
        parameters=1234,
        sotl=10 * slowness,
        tse_ema=5 * slowness,
        pac_bayes_sharpness=rng.uniform(100, 900, len(runs)),
        relative_sharpness=rng.uniform(100, 900, len(runs)),
        train_accuracy=1.0,
        test_accuracy=1 - gap,
        test_error=gap,
        gen_gap=gap,
        gen_gap_at_400=0.4 - gap,
        test_accuracy_at_400=0.55 + gap,
        tse_ema_at_400=5 * slowness,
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
    results.add("flatness", group, record, runs=runs, epochs=epochs, noise=noise)


def run(names, results, out):
    "Run notebooks in this process, which is quicker than a kernel each. Returns what they lacked."
    missing = []
    for name in names:
        space = {"results": {results.folder.name: results.folder}, "out": out}
        cells = [cell for cell in read_nb(ROOT / f"nbs/paper/{name}.ipynb").cells if cell.cell_type == "code"]
        with mpl.rc_context(), contextlib.redirect_stdout(io.StringIO()):
            try:
                exec("\n".join(cell.source for cell in cells[1:]), space)  # The first holds the parameters.
            except NotRun as runs:
                missing.append(str(runs))
        plt.close("all")
    return missing


@pytest.mark.parametrize(("sign", "verdict"), [(1, "holds"), (0, "undecided"), (-1, "fails")])
def test_verdicts_follow_the_runs(sign, verdict, tmp_path):
    results = Results(tmp_path / "laptop")
    runs = made_up(flatness.specs("laptop", "control"), sign=sign)
    # Only one reading of sharpness follows the gap, which must decide nothing.
    save(results, "control", runs.assign(pac_bayes_sharpness=runs.gen_gap + runs.sotl_e / 1000))
    run(["claims"], results, tmp_path)
    claims = table(tmp_path, "claims", "Claim")
    speed, flat, *_, last = claims["Our runs: verdict"]
    assert [speed, flat, last, claims["Our runs: setting"].iloc[0]] == [verdict, "undecided", "not tested", "Frozen"]


@pytest.mark.parametrize(("sign", "verdict"), [(1, "holds"), (-1, "fails")])
def test_training_on_is_judged_against_the_same_runs_cut_short(sign, verdict, tmp_path):
    results = Results(tmp_path / "laptop")
    runs = made_up(flatness.specs("laptop", "augmentation"), sign=sign)
    save(results, "augmentation", runs)
    assert run(["claims", "unfinished"], results, tmp_path) == []
    tau = stats.kendalltau(runs.tse_ema, runs.gen_gap).statistic
    both = table(tmp_path, "continued", "Runs").loc[["Cut at epoch 400", "Trained on"]]
    assert both["τ over the grid"].tolist() == pytest.approx([-tau, tau]) and both["Unfinished"].tolist() == [45, 0]
    claim = table(tmp_path, "claims", "Claim").loc["Augmentation: training on strengthens the link*"]
    assert claim["Our runs: verdict"] == verdict


def test_a_paper_builds_from_groups_that_are_partly_done(tmp_path):
    results = Results(tmp_path / "laptop")
    save(results, "control", made_up(flatness.specs("laptop", "control")))
    save(results, "augmentation", made_up(flatness.specs("laptop", "augmentation")[:1]))
    sgld = made_up(flatness.specs("laptop", "sgld")[:10])
    sgld.loc[0, "status"], sgld.loc[1, "test_accuracy"] = "diverged", 0.5
    save(results, "sgld", sgld)
    benchmark = replace(benchmarks("laptop")["cifar10"], spec=benchmarks("laptop")["cifar10"].spec.replace(epochs=30))
    runs, epochs = invented(benchmark, overfit=0.03, sam=0.03, flatter=2, steps=1.5)
    results.add("optimizers", "cifar10", {}, runs=runs, epochs=epochs)

    missing = run(CHAPTERS, results, tmp_path)
    assert missing == [
        "any network at the first paper's size",
        "augmented runs that were trained on",
        "the six functions",
    ]
    assert typeset(tmp_path, findings=False, missing=missing).read_bytes().startswith(b"%PDF")
    ended = table(tmp_path, "overview", "Source", "Group").loc[("Frozen", "SGLD")]
    assert ended[["Runs", "Ended: diverged", "Unfinished"]].tolist() == [10, 1, 1]
    assert table(tmp_path, "claims", "Paper").loc[2, "Our runs: verdict"].tolist()[:2] == ["fails"] * 2
    assert table(tmp_path, "sam", "Optimizer")["Equal steps: minus SAM"].tolist() == pytest.approx(
        [-0.03] * 14, abs=0.002
    )
    index = table(tmp_path, "index", "Paper", "Original")["Our counterpart"]
    others = [number for number in range(11, 27) if (number - 11) % 4]  # The figures of the other three tasks.
    assert list(index[2][index[2] == "not run"].index) == ["Table 5", *(f"Figure {n}" for n in [10, *others])]
    items = json.loads((tmp_path / "saved.json").read_text("utf-8"))["items"].values()
    assert all(
        "frozen" in item["source"]
        for item in items
        if "laptop-scale" in item["source"] and item["chapter"] != "methods"
    )


def test_a_paper_builds_from_one_row_and_claims_nothing(tmp_path):
    results = Results(tmp_path / "full")
    save(results, "mlp", made_up([flatness.design("full", "mlp", {})[0].replace(depth=2, width=16, lr=0.01)]))
    assert typeset(tmp_path, findings=False, missing=run(CHAPTERS, results, tmp_path)).exists()
    assert set(table(tmp_path, "claims", "Claim")["Our runs: verdict"]) == {"not tested"}
    assert table(tmp_path, "rows", "Group").loc["MLP", ["Calibration", "Accuracy: print"]].tolist() == [True, 0.5071]


def test_trials_that_are_not_the_studys_stop_the_build(tmp_path):
    results = Results(tmp_path / "demo")
    tables = {name: Results(COMMITTED["laptop"]).read("functions", name) for name in ("runs", "outcomes")}
    results.add("functions", "functions", {}, **tables | {"runs": tables["runs"].iloc[1:]})
    with pytest.raises(FlatspeedError, match="himmelblau gd"):
        trajectories({"demo": results.folder})


def test_hostile_names_stay_text(tmp_path):
    with mpl.rc_context():
        Chapter("links", tmp_path).table("names", pd.DataFrame({"x": HOSTILE}), {"x": "$run$"}, caption="#x", source="")
    shutil.copytree(ROOT / "paper/text", tmp_path, dirs_exist_ok=True)
    shutil.copy(tmp_path / "chapters/links.json", tmp_path / "saved.json")
    body = '#import "floats.typ": *\n#show table.cell: it => [#it#metadata(it.body)<cell>]\n#show-saved("names")'
    (tmp_path / "main.typ").write_text(body)
    cells = json.loads(typst.query(str(tmp_path / "main.typ"), "<cell>", field="value"))
    assert [cell["text"] for cell in cells if cell["func"] == "text"] == HOSTILE
    assert "\n'=1+1\n" in (tmp_path / "tables/names.csv").read_text("utf-8")
    assert all(text in (tmp_path / "tables/names.tex").read_text("utf-8") for text in (r"a\_b \& c", r"\#x", r"\$y\$"))


@pytest.mark.parametrize("scale", COMMITTED)
def test_every_committed_network_is_one_that_the_study_would_train(scale):
    for group in (results := Results(COMMITTED[scale])).groups("flatness"):
        assert set(results.rows("flatness", group).spec_id) <= {
            spec_id(each, {}) for each in flatness.specs(scale, group)
        }


@pytest.mark.parametrize("scale", COMMITTED)
def test_the_committed_curves_are_those_of_the_committed_runs(scale):
    runs = networks({scale: COMMITTED[scale]}).query("source != 'Printed' and seed == 0").set_index("key")
    losses = Results(COMMITTED[scale]).read("flatness", "epochs").groupby("key")["train_loss"]
    assert losses.size().to_dict() == runs["epochs_run"].to_dict() and len(runs) >= 45
    np.testing.assert_allclose(losses.sum()[runs.sotl.dropna().index], runs.sotl.dropna(), rtol=1e-5)
