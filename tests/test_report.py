"""`fs.report`: its sentences on tables whose truth is known, and the page as a browser would parse it."""

import base64
import re
from html.parser import HTMLParser
from itertools import product
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import torch

import flatspeed as fs
from flatspeed.cli.main import main
from flatspeed.reporting import analysis, parts


class Page(HTMLParser):
    "The tags, the attributes, the answers by their questions, and what was left out."

    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.answers, self.left_out, self.text = [], [], {}, "", ""
        self.inside = None
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes
        self.inside = tag if tag in ("dt", "dd", "li", "h2", "footer") else self.inside

    def handle_data(self, text):
        self.text += text
        if self.inside == "dt":
            self.question = text
        elif self.inside == "dd":
            self.answers[self.question] = self.answers.get(self.question, "") + text + " "
        elif self.inside == "li":
            self.left_out += text

    def answer(self, word):
        (found,) = (text for question, text in self.answers.items() if word in question)
        return found


@pytest.fixture
def read(tmp_path, monkeypatch):
    "A report, parsed. Its pictures are drawn only on request."

    def read(runs, pictures=False, **options):
        with monkeypatch.context() as patch:
            if not pictures:
                patch.setattr(parts, "picture", lambda *_: "")
            return Page(fs.report(runs, tmp_path / "report.html", **options))

    return read


def sweep(rates=(0.01, 0.03, 0.1), widths=(8, 16, 32), seeds=5):
    "The rate moves the gap and `by_rate`. `real` also knows a run's luck, and `noise` nothing. SAM gains 0.02."
    runs = pd.DataFrame(
        product(["sgd", "sam"], rates, widths, range(seeds)), columns=["optimizer", "lr", "width", "seed"]
    )
    slow, (luck, *own) = -np.log(30 * runs.lr), np.random.default_rng(0).normal(size=(6, len(runs)))
    runs = runs.assign(rho=np.where(runs.optimizer == "sam", 0.05, np.nan), status="budget")
    runs = runs.assign(train_loss=np.exp(slow + own[0] / 3), by_rate=slow + own[1] / 3, noise=own[2])
    runs = runs.assign(real=slow + luck / 2 + own[3] / 9, gen_gap=0.1 + (slow + luck / 2) / 100)
    accuracy = 0.9 - runs.gen_gap + 0.02 * (runs.optimizer == "sam")
    return runs.assign(test_accuracy=accuracy, validation_accuracy=accuracy + own[4] / 200)


def test_the_answers_are_the_truth(read):
    runs = sweep()
    runs.loc[3, ["status", "gen_gap", "validation_accuracy"]] = "diverged", 0.0, 1.0
    found = read(runs)
    tau = fs.correlate(runs, measures="real").iloc[0]
    assert f"rises with real (τ\u00a0{tau.tau:.2f}\u00a0[{tau.tau_low:.2f}" in found.answer("predict")
    assert "No link is shown for noise" in found.answer("predict")
    assert "the whole setting fixed, the link holds for real; no link is shown for by_rate" in found.answer("fixed")
    assert "holds for real" in found.answer("training loss") and "18 independent settings" in found.answer("How sure")
    assert "sam is better than sgd" in found.answer("is better") and "sam is better" in found.answer("best setting")
    best = runs.drop(3).validation_accuracy.idxmax()
    assert found.answer("shipped").startswith(f"Row {best + 1} (") and best != runs.test_accuracy.idxmax()
    assert "1 of 90 rows, diverged or failed: Row 4 (optimizer sgd, lr 0.01, width 8, seed 3)" in found.left_out
    assert "< 0.0001" in found.text and not re.search(r"0\.0000\b|\bnan\b", found.text)


def test_a_small_sweep_is_told_what_it_cannot_show(read):
    found = read(sweep(rates=(0.01, 0.1), widths=[8], seeds=12).drop(columns="validation_accuracy"))
    assert "cannot say" in found.answer("predict") and "too few settings (4)" in found.answer("How sure")
    assert "there is a link for real" in found.answer("fixed")
    assert "needs a validation score" in found.answer("shipped")


def test_with_few_seeds_optimizers_are_compared_over_settings(read):
    answer = read(sweep(seeds=2), measures="real").answer("is better")
    assert "sam is better than sgd" in answer and "for these seeds only" in answer


def test_optimizers_on_grids_of_their_own_are_compared_at_their_best(read):
    runs = sweep(widths=[8]).assign(lr=lambda rows: rows.lr.where(rows.optimizer == "sgd", rows.lr / 100))
    found = read(runs.drop(columns="gen_gap"))
    assert "No setting is shared" in found.answer("is better") and "sam is better" in found.answer("best setting")
    assert "no gen_gap" in found.left_out


def test_a_random_search_is_compared_over_all_its_runs(read):
    runs = (
        sweep(rates=[0.1]).drop(columns="seed").assign(lr=np.geomspace(0.01, 0.1, 30), Name=list(map(hex, range(30))))
    )
    found = read(runs, measures="real")
    assert "sam is better" in found.answer("is better") and "searches" in found.answer("is better")
    assert found.answer("shipped").startswith(hex(runs.validation_accuracy.idxmax()))


def test_names_stay_text_and_nothing_is_loaded(read):
    names = ["<script>alert(1)</script>", '"><img src=x onerror=y>', "{{ 7*7 }} $a$ & 模型\x07"]
    runs = sweep(widths=[8]).drop(columns=["noise", "by_rate"]).rename(columns={"real": names[0]})
    runs = runs.replace({"optimizer": {"sgd": names[1], "sam": names[2]}})
    found = read(runs, pictures=True, title=names[0])
    assert all(name in found.text for name in names)
    assert not {"script", "a", "iframe"} & set(found.tags) and "onerror" not in dict(found.attributes)
    links = [value for name, value in found.attributes if name in ("src", "href")]
    assert all(link.startswith("data:") for link in links)
    drawn = [ElementTree.fromstring(base64.b64decode(link.partition(",")[2])) for link in links if "svg" in link[:20]]
    assert any(names[0] == text.text for svg in drawn for text in svg.findall(".//{*}text"))
    assert not any(svg.findall(".//{*}script") for svg in drawn)


def test_what_cannot_be_pooled_gets_a_part_each(read):
    runs = sweep(widths=[8]).query("optimizer == 'sgd'")
    found = read(pd.concat([runs.assign(code_version="v1"), runs.assign(code_version="v2", real=-runs.real)]))
    assert found.tags.count("dl") == 2 and "code_version: v2" in found.text
    with pytest.raises(fs.FlatspeedError, match="30 parts"):
        read(sweep(), by=["optimizer", "lr", "seed"])


def test_the_choice_is_never_made_on_test_data(read):
    runs = sweep().rename(columns={"validation_accuracy": "val_quality"})
    for options, message in [
        ({"validation": "test_accuracy"}, "test score"),
        ({"validation": "val_quality"}, "higher_is"),
    ]:
        with pytest.raises(fs.FlatspeedError, match=message):
            read(runs.drop(columns="gen_gap"), **options)
    assert analysis.best_runs(runs, "val_quality", higher_is_better=False).index[0] == runs.val_quality.idxmin()


def test_a_store_and_the_command(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(parts, "picture", lambda *_: "")
    specs = fs.Spec(data="digits", model="mlp", epochs=1, train_size=64, validation_size=64).grid(lr=[0.01, 0.1, 1e30])
    runs = fs.sweep(specs, store=tmp_path / "runs", workers=1, measures=["weight_norm"], progress=False)
    with pytest.raises(SystemExit) as stop:
        main(["report", str(tmp_path / "runs"), "-o", str(path := tmp_path / "new folder" / "page.html")])
    assert not stop.value.code and "Wrote" in capsys.readouterr().err
    found = Page(path)
    assert found.answer("shipped").startswith(runs.key[runs.validation_accuracy.idxmax()][:8])
    assert f"diverged or failed: {runs.key[2][:8]}" in found.left_out


def test_checkpoints_ship_the_best_and_not_the_flattest(read, tmp_path):
    torch.manual_seed(0)
    x, net = torch.randn(300, 3), torch.nn.Linear(3, 3, bias=False)
    train, validation, test = zip(x.split(100), x.argmax(1).split(100), strict=True)
    for epoch, name in [(0, "epoch0"), (1, "epoch1"), (2, "epoch2"), (9, "best"), (9, "last")]:
        torch.save(
            {"epoch": epoch, "state_dict": {"weight": net.weight.data + epoch * torch.eye(3)}}, tmp_path / f"{name}.pt"
        )
    table = fs.measure_checkpoints(
        tmp_path, net, train, validation=validation, test=test, measures="weight_norm", progress=False
    )
    found = read(table)
    assert "best.pt (epoch 9)" in found.answer("shipped") and "counted once" in found.left_out
    assert "cannot say" in found.answer("predict") and "`cluster`" in found.answer("How sure")


@pytest.mark.filterwarnings("error::RuntimeWarning", "ignore::flatspeed.FlatspeedWarning")
def test_any_small_table_that_correlate_takes_gets_a_page(read):
    rng, columns = np.random.default_rng(0), ["optimizer", "lr", "seed", "epoch", "train_loss", "val_acc", "test_acc"]
    for trial in range(20):
        names = ["gen_gap", "m", *rng.choice(columns, rng.integers(len(columns) + 1), replace=False)]
        cells = rng.choice(
            [0, 1, 2, np.nan, np.inf], p=[0.4, 0.3, 0.2, 0.07, 0.03], size=(rng.integers(1, 25), len(names))
        )
        assert read(pd.DataFrame(cells, columns=names), pictures=trial < 2, measures="m").answer("predict")


def test_bad_input_gets_one_line(tmp_path):
    runs = sweep()
    for table, path, options, message in [
        (runs, "runs.csv", {}, "must end in .html"),
        (runs, "page.html", {"measures": "rael"}, "Did you mean 'real'"),
        (tmp_path, "page.html", {}, "no finished run"),
        (runs[:0], "page.html", {}, "no rows"),
        (runs[["lr", "real"]], "page.html", {}, "`target`"),
    ]:
        with pytest.raises(fs.FlatspeedError, match=message):
            fs.report(table, tmp_path / path, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("name", "sign"), [("val_mse", -1), ("val/mIoU", 1), ("eval_wer", -1), ("bleu_dev", 1)])
def test_any_score_that_rank_knows_chooses_the_run_and_is_no_measure(name, sign):
    runs = sweep().rename(columns={"validation_accuracy": name})
    assert analysis.best_runs(runs).index[0] == (sign * runs[name]).idxmax()
    assert name not in set(fs.correlate(runs, interval=False).measure)


def test_a_negated_loss_is_not_taken_for_a_loss():
    runs = pd.DataFrame({"val_neg_log_loss": [-0.9, -0.2, -0.5]})
    with pytest.raises(fs.FlatspeedError, match="higher_is_better"):
        analysis.best_runs(runs, "val_neg_log_loss")
    assert analysis.best_runs(runs, "val_neg_log_loss", higher_is_better=True).index[0] == 1
