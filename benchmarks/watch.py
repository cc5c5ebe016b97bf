"""Unedited programs under ``leapwatch run``: are the draws the same, and is it slower?

    python -m benchmarks.watch "examples/funnel.py" "examples/stochastic_volatility.py -n 200" ...

Each argument is a script with its own arguments, such as those in NumPyro's repository. A Bambi
model is always run too. Each is run once under Python, with NumPyro's bar, once in `lw.watch`, and
once under the command, which ends with a diagnosis.
"""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import heading, markdown, seconds

# Loaded into both processes, to keep what each run gave to the program.
KEEP = """
import os, sys

def keep(frame, event, value):
    code = frame.f_code
    if event == "return" and code.co_name == "get_samples" and "/numpyro/" in code.co_filename:
        import jax, numpy
        if type(frame.f_locals["self"]).__module__.startswith("numpyro"):
            flat = [numpy.ravel(x) for x in jax.tree.leaves(value)]
            with open(os.environ["KEEP"], "ab") as file:
                numpy.concatenate(flat, dtype=float).tofile(file)

sys.monitoring.use_tool_id(4, "keep")
def returned(code, offset, value):
    if code.co_name != "get_samples":
        return sys.monitoring.DISABLE
    keep(sys._getframe(1), "return", value)
sys.monitoring.register_callback(4, sys.monitoring.events.PY_RETURN, returned)
sys.monitoring.set_events(4, sys.monitoring.events.PY_RETURN)
"""
IN_BLOCK = """
import runpy, sys, leapwatch
del sys.argv[0]
with leapwatch.watch():
    runpy.run_path(sys.argv[0], run_name="__main__")
"""
BAMBI = """
import sys, bambi, numpy, pandas
rng = numpy.random.default_rng(0)
data = pandas.DataFrame({"x": rng.normal(size=400), "g": rng.integers(20, size=400).astype(str)})
data["y"] = data["x"] + rng.normal(size=20)[data["g"].astype(int)] + rng.normal(size=400)
model = bambi.Model("y ~ x + (1|g)", data)
model.fit(inference_method="numpyro", chains=int(sys.argv[1]), random_seed=0)
"""


def row(words, folder):
    times, draws = [], []
    for command in ([], ["-c", IN_BLOCK], ["-m", "leapwatch", "run"]):
        (kept := folder / "draws").unlink(missing_ok=True)
        paths = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"KEEP": str(kept), "PYTHONPATH": paths, "MPLBACKEND": "agg"}
        environment.pop("CI", None)
        options = {"cwd": folder, "env": environment, "capture_output": True, "check": True}
        times.append(
            seconds(lambda c=command, o=options: subprocess.run([sys.executable, *c, *words], **o))
        )
        draws.append(np.fromfile(kept))
    same = "yes" if np.array_equal(draws[0], draws[-1], equal_nan=True) else "**no**"
    name = " ".join([Path(words[0]).name, *words[1:]])
    markdown(name, same, f"{times[0]:.1f}", *(f"{each / times[0]:.2f}" for each in times[1:]))


if __name__ == "__main__":
    ratios = "`lw.watch` ÷ Python", "The command ÷ Python"
    heading("Whole programs", "Program", "Same draws", "Python (s)", *ratios)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "sitecustomize.py").write_text(KEEP)
        (folder / "bambi_model.py").write_text(BAMBI)
        for script, *words in map(shlex.split, sys.argv[1:]):
            row([os.path.abspath(script), *words], folder)
        for chains in "14":
            row(["bambi_model.py", chains], folder)
