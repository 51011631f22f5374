"""The optimizer study is fair by construction, runs end to end, and its chapters say what the results hold."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import f1_score

from flatspeed import FlatspeedError
from flatspeed.core.errors import FlatspeedWarning
from flatspeed.models.catalogue import build_model, check_model
from flatspeed.report.assemble import build
from flatspeed.runner.building import check_settings
from flatspeed.runner.provenance import provenance
from flatspeed.spec import columns, settings
from flatspeed.studies import optimizers as study
from flatspeed.studies import optimizers_tasks
from flatspeed.studies.results import SCALES, Results

MANUSCRIPT = Path(__file__).parents[1] / "paper"
EVERY_TASK = [(scale, group) for scale in SCALES for group in study.groups(scale)]


@pytest.mark.parametrize(("scale", "group"), EVERY_TASK)
def test_every_spec_is_valid_and_every_optimizer_gets_the_same(scale, group):
    task = study.task_of(scale, group)
    base, tuning = study.base_specs(task), [spec for _, spec in study.tuning_specs(task)]
    for spec in base + tuning:
        check_settings(spec)
    assert len(set(base + tuning)) == len(base + tuning)
    assert not {spec.seed for spec in base} & {spec.seed for spec in tuning}
    assert len({spec.seed for spec in base}) >= 6 and all(spec.validation_size for spec in tuning)
    for specs in (base, tuning):
        offers = {
            name: [(s.model, s.seed, s.lr, s.epochs, s.epoch_evals) for s in specs if s.optimizer == name]
            for name in study.OPTIMIZERS
        }
        assert all(offer == offers["sgd"] for offer in offers.values())


@pytest.mark.parametrize(("scale", "group"), EVERY_TASK)
def test_every_model_suits_its_task(scale, group):
    task = study.task_of(scale, group)
    shape = {"digits": (1, 8, 8), "cifar10": (3, 32, 32), "cifar100": (3, 32, 32)}.get(group)
    for spec in study.models(task):
        check_model(spec.model, shape)
        if shape is not None:
            with torch.device("meta"):
                sizes = {"depth": spec.depth, "width": spec.width, "unit": spec.width_unit}
                model = build_model(spec.model, shape, task.classes, **sizes, options=spec.model_options)
            assert list(model.parameters())[-1].shape == (task.classes,)


def test_the_official_cifar100_stands_in_only_with_a_warning(tmp_path, monkeypatch):
    monkeypatch.setenv("FLATSPEED_DATA", str(tmp_path))
    task = study.task_of("laptop", "cifar100")
    with pytest.warns(FlatspeedWarning, match="cifar100-subset.npz is missing"):
        assert study.available(task).spec == task.spec.replace(data="cifar100")
    (tmp_path / "cifar100-subset.npz").touch()
    assert study.available(task) == task


def test_chance_on_many_labels_is_the_score_of_guessing_all(monkeypatch):
    labels = (np.random.default_rng(0).random((200, 28)) < np.linspace(0.02, 0.3, 28)).astype(np.int64)
    monkeypatch.setattr("flatspeed.data.text.read_text", lambda name, root: {"test": ([], labels)})
    expected = f1_score(labels, np.ones_like(labels), average="macro")
    assert study.chance(study.task_of("laptop", "goemotions")) == pytest.approx(expected)


def chapters(results, scale, out):
    "Build the two chapters, and return their sheet."
    assert build(results, scale, out, MANUSCRIPT, chapters=["optimizers"]).read_bytes().startswith(b"%PDF")
    return json.loads((out / "sheet.json").read_text("utf-8"))


def test_a_small_study_runs_once_and_reaches_the_paper(tmp_path, monkeypatch):
    task = study.task_of("demo", "digits")
    spec = task.spec.replace(epochs=2, epoch_evals=4, width=2, lr=0.1)
    small = replace(task, spec=spec, others={}, seeds=1, trials=2, measure_budget=4096)
    monkeypatch.setitem(optimizers_tasks._DEMO, "digits", small)
    results, store = Results(tmp_path / "demo"), tmp_path / "store"
    with ThreadPoolExecutor(1) as executor:
        runs = study.run("demo", "digits", store=store, results=results, executor=executor)
    assert len(runs) == study.plan("demo", "digits")[0]
    assert runs["grad_evals"].tolist() == [16 if setting == "equal steps" else 8 for setting in runs["setting"]]
    assert runs.loc[runs["setting"] != "tuning", ["sotl", "loss_sensitivity"]].notna().all().all()
    for name, own in runs.groupby("optimizer"):
        trials = own[own["setting"] == "tuning"].set_index("lr")["validation_accuracy"]
        assert own.loc[own["setting"] == "tuned", "lr"].item() == trials.idxmax(), name

    again = study.run("demo", "digits", store=store, results=results, executor=executor)  # It takes no more work.
    pd.testing.assert_frame_equal(again, runs)
    sheet = chapters(results, "demo", tmp_path / "out")
    assert sheet["facts"]["optimizers-scores-counts"]["tuned"] == {"too few runs": 7}
    assert {claim["verdict"] for claim in sheet["claims"]} == {"undecided", "not run"}


def test_a_failed_run_stops_the_study(tmp_path):
    task = study.task_of("demo", "digits")
    broken = task.spec.replace(model="resnet8", model_options={"width": 0})
    with (
        ThreadPoolExecutor(1) as executor,
        pytest.warns(FlatspeedWarning, match="failed"),
        pytest.raises(FlatspeedError, match="1 of 1 runs on Digits failed.*width"),
    ):
        study.sweep_task(task, [broken], store=tmp_path, executor=executor)


def save_invented(results, scale, group):
    "Results in which SAM alone is flatter, slower and better, and one run of NiM diverges."
    task, rng, runs, epochs = study.task_of(scale, group), np.random.default_rng(0), [], []
    tuned = study.tuned_specs(task, dict.fromkeys(study.OPTIMIZERS, 1))
    specs = {"base": study.base_specs(task), "equal steps": study.equal_steps_specs(task), "tuned": tuned}
    for setting, spec in [(name, each) for name in specs for each in specs[name]]:
        key, sam, epoch = f"{group}-{len(runs)}", spec.optimizer == "sam", np.arange(1, spec.epochs + 1)
        wobble = 0.0005 * (-1) ** (spec.seed + study.OPTIMIZERS.index(spec.optimizer))  # Zero in the mean.
        score = 0.6 + 0.05 * sam + 0.005 * spec.seed + wobble
        test, validation = score + rng.normal(0, 0.002, (2, spec.epochs))
        curve = {"key": key, "epoch": epoch, "grad_evals": epoch * spec.epoch_evals, "train_loss": 1 / epoch}
        curve |= {"test_f1": test, "validation_f1": validation, "test_error": 1 - test}
        epochs.append(pd.DataFrame(curve | {"validation_error": 1 - validation}))
        found = {"relative_sharpness": 900 / (1 + sam), "sotl": 5 + sam, "gen_gap": 0.1, "train_loss": 0.1}
        found |= {"loss_sensitivity": 0.2, "weight_norm": 30, "relative_sharpness_se": 20}
        found |= {"train_error": 0.05, "test_loss": 0.5}
        found = {name: value * (1 + wobble) for name, value in found.items()} | {f"test_{task.metric}": score}
        diverged = (spec.optimizer, spec.seed, setting) == ("nim", 0, "tuned")
        row = {"key": key, "setting": setting, "status": "diverged" if diverged else "budget", "chance": 0.1}
        row |= {"parameters": 1000, "epochs_run": spec.epochs, "grad_evals": spec.epochs * spec.epoch_evals}
        runs.append(columns(settings(spec)) | row | ({} if diverged else found))
    results.save("optimizers", group, provenance(), runs=pd.DataFrame(runs), epochs=pd.concat(epochs))


def test_the_chapters_find_what_was_planted_and_name_what_is_missing(tmp_path):
    results = Results(tmp_path / "laptop")
    for group in ("cifar10", "goemotions"):
        save_invented(results, "laptop", group)
    sheet = chapters(results, "laptop", tmp_path / "out")
    facts = sheet["facts"]
    assert facts["optimizers-missing"] == "CIFAR-100 and TweetEval" and facts["optimizers-diverged"] == 2
    assert facts["optimizers-scores-counts"]["tuned"] == {"better": 2, "equivalent": 12}
    established = {word: count for word, count in facts["intervention-tally"]["all"].items() if count}
    assert established == {"flatter": 5, "slower": 5, "better score": 5}
    assert [claim["verdict"] for claim in sheet["claims"]] == ["supported", "contradicted", "supported"]
    assert "CIFAR-10 (3,000 training examples)" in sheet["items"]["optimizers-scores"]["source"]


def test_the_chapters_build_before_anything_has_run(tmp_path):
    sheet = chapters(Results(tmp_path / "full"), "full", tmp_path / "out")
    assert [claim["verdict"] for claim in sheet["claims"]] == ["not run"] * 3
    assert not any("measured here" in item["source"] for item in sheet["items"].values())


def test_the_committed_results_are_the_whole_of_the_second_study():
    results = Results(MANUSCRIPT / "results" / "laptop")
    runs, epochs = results.read("optimizers"), results.read("optimizers", "epochs")
    assert sorted(results.groups("optimizers")) == sorted(study.groups("laptop"))
    fields = ["model", "optimizer", "seed", "lr", "epochs", "epoch_evals"]
    for group, own in runs.groupby("group"):
        task = study.task_of("laptop", group)
        best = study.best_trials(own[own["setting"] == "tuning"], task.metric)
        for setting, specs in [("base", study.base_specs(task)), ("tuned", study.tuned_specs(task, best))]:
            saved = own.loc[own["setting"] == setting, fields].to_numpy().tolist()
            assert saved == [[getattr(spec, name) for name in fields] for spec in specs], (group, setting)
    reported = runs[(runs["setting"] != "tuning") & (runs["status"] != "diverged")]
    np.testing.assert_allclose(epochs.groupby("key")["train_loss"].sum()[reported["key"]], reported["sotl"])
