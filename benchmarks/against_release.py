"""Have `check` and `diagnose` slowed since a commit? `python -m benchmarks.against_release COMMIT`.

Each time is the CPU time of a first call in a fresh process, so its imports and compilation count.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.harness import Table, in_turn

PAIRS = 3


def measure(name):
    from numpyro.infer import NUTS

    import leapwatch as lw
    from benchmarks import workloads

    model = getattr(workloads, name)
    args = getattr(workloads, f"{name}_data")(500)
    began = time.process_time()
    lw.check(model, args)
    checked = time.process_time() - began
    mcmc = lw.MCMC(NUTS(model), num_warmup=500, num_samples=1000, num_chains=4, progress_bar=False)
    mcmc.run(workloads.KEY, *args)
    began = time.process_time()
    lw.diagnose(mcmc, progress_bar=False)
    print(json.dumps({"check": checked, "diagnose": time.process_time() - began}))


def apart(source, name):
    command = [sys.executable, "-m", "benchmarks.against_release", "--once", name]
    environment = os.environ | {"PYTHONPATH": str(source), "OPENBLAS_NUM_THREADS": "1"}
    return lambda: json.loads(subprocess.check_output(command, env=environment))


def main(commit):
    table = Table()
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", commit, "src"])
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        for name in ("logistic", "recursion"):
            pairs = list(in_turn(apart("src", name), apart(Path(folder, "src"), name), PAIRS))
            for task in ("check", "diagnose"):
                ratio = median(now[task] / then[task] for now, then in pairs)
                table.row(f"`{task}` of `{name}`: now ÷ at {commit}", ratio, high=1.2)
    return table.missed


if __name__ == "__main__":
    sys.exit(measure(sys.argv[2]) if sys.argv[1] == "--once" else main(sys.argv[1]))
