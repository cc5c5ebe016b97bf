"""A program leaves the same files, output and status under ``leapwatch run`` as under Python."""

import os
import py_compile
import signal
import subprocess
import sys
import textwrap
import zipapp

import pytest

pytestmark = pytest.mark.stack
WHO_AM_I = """
    import sys
    print(__name__, __file__, __package__, __cached__, type(__loader__).__name__, __doc__)
    print(__spec__ and (__spec__.name, __spec__.origin), sorted(globals()), type(__builtins__))
    print(sys.argv, sys.path, vars(sys.modules["__main__"]) is globals())
"""
RAISES = """
    def fail():
        raise KeyError("k")
    try:
        fail()
    except KeyError as error:
        raise ValueError("v") from error
"""
# Each is the program, and the status that Python gives it.
SCRIPTS = {
    "file left open": (
        """
        def unused(): ...
        out = open("out.txt", "w")
        out.write("result")
        """,
        0,
    ),
    "atexit": (
        """
        import atexit, pickle, sys
        class Result: ...
        atexit.register(lambda: print(pickle.dumps(Result()), sys.argv, sys.path[0]))
        atexit.register(print, "first")
        sys.exit(3)
        """,
        3,
    ),
    "threads that outlive the last line": (
        """
        import atexit, pickle, sys, threading
        class Result: ...
        def last():
            print(pickle.dumps(Result()), sys.argv)
        def wait():
            threading.main_thread().join()
            threading.Thread(target=last, name="job_1").start()
        atexit.register(print, "exit")
        threading.Thread(target=wait).start()
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        """,
        0,
    ),
    "pools that are not shut down": (
        """
        import time
        from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
        from pathlib import Path
        def job(n):
            time.sleep(0.02)
            Path(f"{n}.txt").write_text(str(n))
        if __name__ == "__main__":
            processes, threads = ProcessPoolExecutor(1), ThreadPoolExecutor(1)
            for n in range(6):
                (processes if n < 3 else threads).submit(job, n)
        """,
        0,
    ),
    "spawned child": (
        """
        import multiprocessing, sys
        def who(_):
            return __name__, sys.argv
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.map(who, [0]))
        """,
        0,
    ),
    "forked child that runs to the end": (
        """
        import os, sys
        if child := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        else:
            sys.exit(5)
        """,
        0,
    ),
    "closed stdout": ("import sys; print('a'); sys.stdout.close()", 0),
    "streams sent to a file": (
        "import sys; sys.stdout = sys.stderr = open('log.txt', 'w'); print('a')",
        0,
    ),
    "exit with a message": ("import atexit; atexit.register(print, 'a'); exit('no data')", 1),
    "exception": (RAISES, 1),
    "syntax error": ("x = (", 1),
    "own excepthook": (
        "import sys; sys.excepthook = lambda kind, *_: sys.exit(print(kind) or 9); 1 / 0",
        9,
    ),
    "ctrl-c": (
        """
        import atexit, signal
        out = open("out.txt", "w")
        atexit.register(out.write, "kept")
        signal.raise_signal(signal.SIGINT)
        """,
        -signal.SIGINT,
    ),
    "terminated": ("import signal; signal.raise_signal(signal.SIGTERM)", -signal.SIGTERM),
    "signal handler": (
        """
        import signal, sys
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(4))
        signal.raise_signal(signal.SIGTERM)
        """,
        4,
    ),
    "standard input": ("print(input().upper())", 0),
    "own module with a standard name": ("import argparse; print(argparse.OWN)", 0),
    "environment set before any import": (
        "import sys; print({'numpy', 'jax'} & set(sys.modules))",
        0,
    ),
}
STARTS = [
    "app/main.py -- --tune -h --version",
    "./app/../app/main.py",
    "link.py",
    "-m app.main -m a",
    "-m app",
    "app a",
    "app.pyz",
    "main.pyc",
]


@pytest.fixture
def both(tmp_path):
    """Runs a program both ways, in the same folder, and gives Python's status."""
    (app := tmp_path / "app").mkdir()
    (app / "argparse.py").write_text("OWN = 1")
    (tmp_path / "link.py").symlink_to(app / "main.py")
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}

    def outcome(*words):
        before = set(tmp_path.iterdir())
        done = subprocess.run(
            [sys.executable, *words],
            cwd=tmp_path,
            env=environment,
            input="typed\n",
            capture_output=True,
            text=True,
            timeout=120,
        )
        files = {}
        for file in set(tmp_path.iterdir()) - before:
            files[file.name] = file.read_text()
            file.unlink()
        return done.returncode, files, done.stdout, done.stderr.splitlines()

    def compare(source, start):
        for name in ("main.py", "__main__.py"):
            (app / name).write_text(textwrap.dedent(source))
        zipapp.create_archive(app, tmp_path / "app.pyz")
        py_compile.compile(app / "main.py", tmp_path / "main.pyc", quiet=2)
        plain = outcome(*start.split())
        *watched, stderr = outcome("-m", "leapwatch", "run", *start.split())
        theirs = [line for line in stderr if not line.startswith("leapwatch: no run of")]
        assert (*watched, theirs) == plain
        is_killed = plain[0] == -signal.SIGTERM
        assert len(stderr) - len(theirs) == (0 if is_killed else 1)
        return plain[0]

    return compare


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_ends_the_same(name, both):
    source, status = SCRIPTS[name]
    assert both(source, "app/main.py") == status


@pytest.mark.parametrize("start", STARTS)
def test_a_program_sees_the_same_names_and_paths(start, both):
    assert both(WHO_AM_I, start) == 0


@pytest.mark.parametrize("start", ["-m app.main", "-m app.gone", "app"])
def test_a_module_fails_in_the_same_words(start, both):
    assert both(RAISES, start) == 1


def test_a_forked_child_is_not_watched():
    # JAX cannot run in a child of a process that has used it, so a stand-in takes its place.
    code = """
import os
from leapwatch._watch import patches
class MCMC:
    def run(self):
        print("left alone", flush=True)
with patches.opened(patches.Block(print)):
    patches.patch(MCMC, "run", handler=None)
    if os.fork():
        os.wait()
    else:
        MCMC().run()
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("left alone\n", "")
