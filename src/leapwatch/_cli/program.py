"""Runs a script or a module in this process, as the ``python`` command would."""

import builtins
import io
import os
import pkgutil
import sys
from importlib.machinery import PathFinder, SourceFileLoader, SourcelessFileLoader
from types import ModuleType

from leapwatch._compat.python import run_module_as_main
from leapwatch._display.stream import Stream


def execute(words: list[str], is_module: bool) -> int | None:
    """Run the program to its last line. Gives its exit status, or ``None`` after Ctrl-C."""
    try:
        try:
            _run_as_main(words, is_module)
        except SystemExit:
            raise
        except BaseException as error:
            uncaught = error
        else:
            return 0
        _show(uncaught)
        return None if type(uncaught) is KeyboardInterrupt else 1
    # The program's own excepthook may exit too.
    except SystemExit as end:
        if end.code is None or isinstance(end.code, int):
            return end.code or 0
        Stream().write(f"{end.code}\n")
        return 1


def _run_as_main(words: list[str], is_module: bool) -> None:
    # It stays until Python exits, for threads, pickles and files that the program leaves open.
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    if sys.version_info < (3, 14):
        vars(main)["__annotations__"] = {}
    name, *arguments = words
    if is_module:
        sys.argv = ["-m", *arguments]
        _search_first(os.getcwd())
        run_module_as_main(name, True)
        return
    sys.argv = list(words)
    path = os.getcwd() if name == "." else os.path.join(os.getcwd(), name)
    is_folder_or_zip = pkgutil.get_importer(path) is not None
    if is_folder_or_zip:
        if sys.flags.safe_path:
            sys.path.insert(0, path)
        _search_first(path)
        run_module_as_main("__main__", False)
        return
    _search_first(os.path.dirname(os.path.realpath(path)))
    _run_file(path, main)


def _run_file(path: str, main: ModuleType) -> None:
    vars(main).update(__file__=path, __cached__=None)
    if path.endswith(".pyc"):
        main.__loader__ = loader = SourcelessFileLoader("__main__", path)
        code = loader.get_code("__main__")
        assert code
    else:
        main.__loader__ = SourceFileLoader("__main__", path)
        with io.open_code(path) as file:
            code = compile(file.read(), path, "exec", dont_inherit=True)
    exec(code, vars(main))


def _search_first(folder: str) -> None:
    """Put the program's folder where Python had put the command's."""
    if sys.flags.safe_path:
        return
    sys.path[0] = folder
    # A module of the program's, such as calendar.py, wins over one that the command has imported.
    for name, module in list(sys.modules.items()):
        loaded = getattr(module, "__spec__", None)
        if "." in name or loaded is None or not loaded.has_location:
            continue
        own = PathFinder.find_spec(name, [folder])
        if own and own.has_location and own.origin != loaded.origin:
            for hidden in [each for each in sys.modules if each.partition(".")[0] == name]:
                del sys.modules[hidden]


def _show(error: BaseException) -> None:
    """Print an uncaught exception without the command's own frames."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    error.__traceback__ = frames
    vars(sys).update(last_type=type(error), last_value=error, last_traceback=frames, last_exc=error)
    try:
        sys.excepthook(type(error), error, frames)
    except Exception as failure:
        failure.__context__ = error
        sys.__excepthook__(type(failure), failure, failure.__traceback__)
