"""A sweep on the compiled shortcuts against the same sweep with no compiler."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import flatspeed as fs
from flatspeed.models import compiling


@pytest.fixture
def forget_compiled():
    def forget():
        compiling.compiled.cache_clear()
        compiling._warn_once.cache_clear()

    forget()
    yield forget
    forget()


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.filterwarnings("error::flatspeed.FlatspeedWarning")
def test_without_a_compiler_a_sweep_warns_and_gives_the_same_numbers(tmp_path, monkeypatch, forget_compiled):
    x, y = np.random.default_rng(0).integers(0, 256, (30, 32, 32, 3), dtype=np.uint8), np.arange(30) % 3
    np.savez(tmp_path / "data.npz", x_train=x[:20], y_train=y[:20], x_test=x[20:], y_test=y[20:])
    base = fs.Spec(data=str(tmp_path / "data.npz"), model="skipinit", width=4, width_unit=2, epochs=2, batch_size=8)
    specs = [base, base.replace(augment=True, views=2), base.replace(optimizer="sam")]
    specs += [base.replace(optimizer="nig-mbh", radius=0.1, local_steps=2)]
    specs += [base.replace(model="resnet", optimizer="sam"), base.replace(model="resnet8", model_options={"width": 8})]
    specs += [specs[-1].replace(optimizer="nim-mpbh", radius=0.1, local_steps=2)]

    def sweep(store):
        with ThreadPoolExecutor(1) as here:
            options = {"measures": "loss_sensitivity", "measure_options": {"budget": 1024}, "device": "cpu"}
            runs = fs.sweep(specs, store=tmp_path / store, executor=here, progress=False, **options)
        return runs[["train_loss", "test_loss", "sotl", "loss_sensitivity"]]

    compiled = sweep("compiled")
    forget_compiled()
    monkeypatch.setenv("CC", str(tmp_path / "no-such-compiler"))
    with pytest.warns(fs.FlatspeedWarning, match="faster on a CPU with a C compiler.*no-such-compiler") as caught:
        plain = sweep("plain")
    assert len(caught) == 1 and plain.notna().all(axis=None)
    pd.testing.assert_frame_equal(compiled, plain, rtol=1e-3)
