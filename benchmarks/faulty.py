"""Is the known cause of each faulty model in ``tests/models`` found, and are sound ones let be?

The findings were developed on these models, so this guards against losses and is no estimate for
other models. Runs are kept on disk, and one that is there is judged again without being sampled.
"""

import argparse
import pickle
import warnings
from pathlib import Path

import cloudpickle
import jax

import leapwatch as lw
from benchmarks.harness import heading, markdown
from tests.models import check, diagnose, later, meant, reported

FAULTY = diagnose.FAULTY | diagnose.HELD_OUT | meant.CASES | reported.FAULTY | later.FAULTY
SOUND = diagnose.HEALTHY | reported.SOUND | later.SOUND
# These are checked, and not sampled.
FAULTY |= {f"check {name}": case for name, case in check.FAULTY.items()}
SOUND |= {f"check {name}": case for name, case in check.SOUND.items()}


def report_on(name, case, key, folder):
    if name.startswith("check "):
        return lw.check(case.model, case.args, rng_key=jax.random.key(key))
    file = folder / f"{name}.{key}.pkl"
    if not file.exists():
        try:
            file.write_bytes(cloudpickle.dumps(case.run(key)))
        except (RuntimeError, ValueError):
            # It cannot start.
            return lw.check(case.model, case.args)
    return case.diagnose(pickle.loads(file.read_bytes()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="models; all by default")
    parser.add_argument("--folder", type=Path, default=Path(".faulty_cache"))
    parser.add_argument("--key", type=int, default=0)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    # NumPyro warns of some of these models' faults.
    warnings.simplefilter("ignore")
    heading("The first finding should have the known kind and site.", "Model", "Right", "Findings")
    right = {}
    for name in options.names or FAULTY | SOUND:
        case = (FAULTY | SOUND)[name]
        report = report_on(name, case, options.key, options.folder)
        right[name] = case.is_answered_by(report) if name in FAULTY else not report.findings
        found = (" ".join([finding.kind, *finding.sites[:1]]) for finding in report.findings)
        markdown(name, "yes" if right[name] else "no", ", ".join(found))
        jax.clear_caches()
    for label, cases in {"faulty": FAULTY, "sound": SOUND}.items():
        own = [right[name] for name in cases if name in right]
        print(f"\nOf {len(own)} {label} models, {sum(own)} got the right answer.")


if __name__ == "__main__":
    main()
