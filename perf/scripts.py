"""Running a user's script or module in this process, as `python` would. `tritensor run` and `record` share it."""

import os
import runpy
import signal
import sys
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import click

# A command's `context_settings`, so that all that follows the script's name is the script's, flags included.
SCRIPT_SETTINGS = {"allow_interspersed_args": False}


def takes_a_script(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the parameters `module`, `script` and `arguments`, which are those of `find_script`."""
    command = click.argument("arguments", nargs=-1, type=click.UNPROCESSED)(command)
    command = click.argument("script")(command)
    return click.option("-m", "module", is_flag=True, help="SCRIPT is a module's name, as in python -m.")(command)


class Script(NamedTuple):
    name: str  # of a module, or the absolute path of a file
    arguments: Sequence[str]
    module: bool

    def run(self) -> int | str | None:
        """Runs it as `__main__`, and gives what to pass to `sys.exit`. If it raises, the traceback is printed."""
        sys.argv = [self.name, *self.arguments]
        try:
            if self.module:
                runpy.run_module(self.name, run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(self.name, run_name="__main__")
        except SystemExit as leaving:
            return leaving.code
        except BaseException as error:
            sys.excepthook(type(error), _from_the_script_down(error), error.__traceback__)
            return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
        return 0


def find_script(script: str, arguments: Sequence[str], module: bool) -> Script:
    """Puts the folder that Python would on `sys.path`. A script that is not there is a usage error."""
    if module:
        sys.path.insert(0, os.getcwd())
        # Looking for a submodule would run its package, too early.
        package = script.partition(".")[0]
        if not (package and find_spec(package)):
            raise click.UsageError(f"there is no module named {script!r}")
        return Script(script, arguments, module)
    if not os.path.exists(script):
        raise click.UsageError(f"there is no file {script!r}; give a Python script, or -m and a module")
    sys.path.insert(0, str(Path(script).resolve().parent))
    return Script(os.path.abspath(script), arguments, module)


def _from_the_script_down(error: BaseException) -> BaseException:
    """Drops this file's and runpy's frames from the top of the traceback."""
    while error.__traceback__ and error.__traceback__.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        error.__traceback__ = error.__traceback__.tb_next
    return error
