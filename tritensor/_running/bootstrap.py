"""The program that runs a script for `tritensor run` and `record`: python bootstrap.py SETTINGS SCRIPT ARGUMENTS...

It does what `python SCRIPT` does, and leaves the rest to the interpreter: tracebacks, the status, threads, exit hooks.
It imports neither torch nor NumPy before the script does, since they read the environment that the script may set.
"""

import atexit
import builtins
import json
import os
import pkgutil
import runpy
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader, SourcelessFileLoader
from types import FrameType, ModuleType, TracebackType
from typing import Any, Protocol

# Wherever the script gets these from, tritensor must have the same.
_SHARED = {"__main__", "tritensor", "torch", "triton", "numpy", "ml_dtypes", "einops"}


class Watcher(Protocol):
    """What a command does beside the script. It is made once tritensor has been imported."""

    def watch_torch(self) -> None:
        """The script has imported torch."""

    def can_report(self) -> bool:
        """The script's last line has run. This is the last moment at which the status can change."""

    def report(self, early_end: str | None) -> None:
        """The script's threads and exit hooks have run too. `early_end` says how it ended, unless it succeeded."""


class _Shadowed:
    """The modules that a file beside the script hides, as a `statistics.py` would. Each side gets its own."""

    def __init__(self, folder: str) -> None:
        self._folder, self._is_revealed = folder, False
        self._ours: dict[str, ModuleType] = {}

    @contextmanager
    def revealed(self) -> Iterator[None]:
        path, others = sys.path[:], [entry for entry in sys.path if os.path.abspath(entry) != self._folder]
        beside = pkgutil.iter_modules([self._folder] if path != others else [])
        names = {each.name for each in beside if PathFinder.find_spec(each.name, others)} - _SHARED
        if self._is_revealed or not names:
            yield
            return
        theirs = self._swap(names, self._ours)
        sys.path[:], self._is_revealed = [*others, self._folder], True
        try:
            yield
        finally:
            sys.path[:], self._is_revealed = path, False
            self._ours = self._swap(names, theirs)

    @staticmethod
    def _swap(names: set[str], modules: dict[str, ModuleType]) -> dict[str, ModuleType]:
        taken = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in names}
        sys.modules.update(modules)
        return taken


class _Session:
    """Also a finder of modules, by which it learns that torch or tritensor has been imported."""

    def __init__(self, watcher: str, options: dict[str, Any], home: str, folder: str) -> None:
        self._watcher_name, self._options, self._home = watcher, options, home
        self._watcher: Watcher | None = None
        self._shadowed = _Shadowed(folder)
        self._process, self._has_reported = os.getpid(), False
        self.early_end: str | None = None

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        afterwards = {"torch": self._watch_torch, "tritensor": self._make_watcher}.get(name)
        if afterwards is None or target is not None or os.getpid() != self._process:
            return None
        others = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
        # A checkout that is not installed may be on no path of the script's.
        spec = PathFinder.find_spec(name, [self._home]) if name == "tritensor" else None
        spec = spec or next(filter(None, others), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_tell(module: ModuleType) -> None:
                execute(module)
                self._aside(afterwards)

            spec.loader.exec_module = execute_and_tell  # type: ignore[method-assign]
        return spec

    def can_report(self) -> bool:
        """A child that the script forked comes back through here too, and has nothing to report."""
        if os.getpid() != self._process:
            return True
        self._aside(lambda: import_module("tritensor"))
        with self._shadowed.revealed():
            return self._watcher is None or self._watcher.can_report()

    def report(self) -> None:
        if os.getpid() != self._process or self._has_reported:
            return
        self._has_reported = True
        # The script may have replaced or closed its streams. What it wrote comes first.
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        with (
            suppress(OSError),
            open(1, "w", errors="replace", closefd=False) as output,
            open(2, "w", 1, errors="replace", closefd=False) as errors,
            redirect_stdout(output),
            redirect_stderr(errors),
            self._shadowed.revealed(),
        ):
            self._aside(lambda: import_module("tritensor"))
            if self._watcher:
                self._watcher.report(self.early_end)

    def _make_watcher(self) -> None:
        if self._watcher is None:
            self._watcher = pkgutil.resolve_name(self._watcher_name)(**self._options)

    def _watch_torch(self) -> None:
        import_module("tritensor")
        if self._watcher:
            self._watcher.watch_torch()

    def _aside(self, action: Callable[[], object]) -> None:
        """Whatever goes wrong in it must not stop the script."""
        try:
            with self._shadowed.revealed():
                action()
        except Exception as error:
            print(f"tritensor could not start, and the script runs without it: {error!r}", file=sys.stderr)


def _report_on_sigterm(session: _Session) -> None:
    """torchrun and job schedulers stop a process with SIGTERM, which skips exit hooks.

    The handler poses as the default action. A script that found a handler would chain to it, or not set its own.
    """
    set_handler, get_handler = signal.signal, signal.getsignal

    def terminate(number: int, frame: FrameType | None) -> None:
        set_handler(number, signal.SIG_DFL)
        session.early_end = "was stopped by SIGTERM"
        try:
            session.report()
        finally:
            signal.raise_signal(number)

    def as_shown(handler: Any) -> Any:
        return signal.SIG_DFL if handler is terminate else handler

    def set_in_disguise(signalnum: int, handler: Any) -> Any:
        is_default = signalnum == signal.SIGTERM and handler == signal.SIG_DFL
        return as_shown(set_handler(signalnum, terminate if is_default else handler))

    def leave_a_child_alone() -> None:
        signal.signal, signal.getsignal = set_handler, get_handler
        if get_handler(signal.SIGTERM) is terminate:
            set_handler(signal.SIGTERM, signal.SIG_DFL)

    if get_handler(signal.SIGTERM) == signal.SIG_DFL:
        set_handler(signal.SIGTERM, terminate)
        signal.signal, signal.getsignal = set_in_disguise, lambda signalnum: as_shown(get_handler(signalnum))
        os.register_at_fork(after_in_child=leave_a_child_alone)


def _run_as_main(script: str, arguments: list[str], is_module: bool) -> None:
    """The script's module stays `__main__` to the end, for the threads and hooks that pickle its classes."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    interpreter = sys.orig_argv[: -len(sys.argv)]
    sys.orig_argv = [*interpreter, "-m", script, *arguments] if is_module else [*interpreter, script, *arguments]
    sys.argv = ["-m" if is_module else script, *arguments]
    path = os.path.join(os.getcwd(), script)
    # The function of runpy is the one that the interpreter itself calls.
    if is_module:
        runpy._run_module_as_main(script)  # type: ignore[attr-defined]
    elif pkgutil.get_importer(path):  # a folder or a zip file
        sys.path[: not sys.flags.safe_path] = [path]
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
    elif path.endswith(".pyc"):
        vars(main).update(__file__=path, __cached__=None, __loader__=SourcelessFileLoader("__main__", path))
        exec(main.__loader__.get_code("__main__"), vars(main))  # type: ignore[union-attr]
    else:
        loader = SourceFileLoader("__main__", path)
        vars(main).update(__file__=path, __cached__=None, __loader__=loader)
        exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))


def _how_it_ended(error: BaseException) -> str | None:
    if not isinstance(error, SystemExit):
        return f"ended with {type(error).__name__}"
    return None if error.code in (None, 0) else f"ended with status {error.code if isinstance(error.code, int) else 1}"


def _from_the_script_down(frames: TracebackType | None) -> TracebackType | None:
    while frames and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    return frames


if __name__ == "__main__":
    settings = json.loads(sys.argv[1])
    script_folder = os.getcwd() if settings["module"] else os.path.dirname(os.path.realpath(sys.argv[2]))
    if not sys.flags.safe_path:
        sys.path[0] = script_folder
    session = _Session(settings["watcher"], settings["options"], settings["home"], script_folder)
    sys.meta_path.insert(0, session)
    # The first hook to be registered is the last to run.
    atexit.register(session.report)
    if settings["reports_on_sigterm"]:
        _report_on_sigterm(session)
    try:
        _run_as_main(sys.argv[2], sys.argv[3:], settings["module"])
    except BaseException as error:
        session.early_end = _how_it_ended(error)
        if session.can_report() or session.early_end:
            # A bare `raise` at the top level adds no frame.
            error.__traceback__ = _from_the_script_down(error.__traceback__)
            raise
        sys.exit(1)
    if not session.can_report():
        sys.exit(1)
