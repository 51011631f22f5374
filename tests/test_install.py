"""The package as users get it: outside the checkout, with nothing but its own dependencies."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
USE = """
import importlib.util, pathlib, sys
import flatspeed as fs

assert pathlib.Path(fs.__file__).is_relative_to(sys.prefix)
assert not any(importlib.util.find_spec(name) for name in ("nbdev", "fastcore", "jupyter_core", "IPython"))
assert all(getattr(fs, name) for name in fs.__all__) and len(fs.published("runs")) == 270
runs = fs.sweep(fs.Spec(data="digits", model="skipinit", width=1, epochs=15, lr=0.03), store=sys.argv[1])
assert runs.test_accuracy[0] > 0.8 and runs.pac_bayes_sharpness[0] > 0
fs.published("runs").to_csv("printed.csv", index=False)
"""


@pytest.mark.slow
def test_wheel_sdist_and_git_each_install_and_run(tmp_path):
    "The dependencies are gigabytes, so the three take turns in one new environment."

    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
        return done.stdout

    run(sys.executable, "-m", "build", "--outdir", "dist", ROOT)
    run(sys.executable, "-m", "venv", "env")
    python, flatspeed = tmp_path / "env/bin/python", tmp_path / "env/bin/flatspeed"
    sources = [next(tmp_path.glob("dist/*.whl")), next(tmp_path.glob("dist/*.tar.gz")), f"git+{ROOT.as_uri()}"]
    try:
        for number, source in enumerate(sources):
            run(python, "-m", "pip", "install", "--no-compile", "--constraint", ROOT / "constraints.txt", source)
            run(python, "-c", USE, f"runs-{number}")
            assert "1 done" in run(flatspeed, "status", "--store", f"runs-{number}")
            assert "tse_ema" in run(flatspeed, "correlate", "printed.csv")
            run(python, "-m", "pip", "uninstall", "--yes", "flatspeed")
    finally:
        shutil.rmtree(tmp_path / "env")
