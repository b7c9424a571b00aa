"""The commands: `python -m inference generate | chat | embed | transcribe | serve | accuracy | bench | pack | ...`."""

import io
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib import import_module

from .. import env
from .arguments import parse
from .startup import importing

__all__ = ["guarded", "main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Return 0 for success, 1 for accuracy past its threshold or for bad rows, and 2 for an error."""
    args = parse(argv)

    def run() -> int:
        with importing():  # torch and transformers take seconds, and `report` must run where they are broken.
            command = import_module(f".{args.command}", __name__)
        return command.run(args)

    return guarded(run)


def guarded(command: Callable[[], int]) -> int:
    """Run a command. Print each warning as one line, and turn an exception into a message and an exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A model may write what the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    show_warning, warnings.showwarning = warnings.showwarning, _show_warning
    try:
        status = command()
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Otherwise the flush at exit fails again.
        return 141
    except Exception as error:
        if env.wants_tracebacks():
            raise
        print(f"fused-inference: error: {describe(error)}", file=sys.stderr)
        return 2
    finally:
        warnings.showwarning = show_warning


def _show_warning(message: Warning | str, *location: object, **options: object) -> None:
    print(f"fused-inference: warning: {' '.join(str(message).split())}", file=sys.stderr)


def describe(error: Exception) -> str:
    """Format an error as one line, followed only by its notes, which hold any compiler output."""
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, ValueError) and hasattr(error, "errors"):  # pydantic's error lists each invalid field.
        return "; ".join(_field_error(field_error) for field_error in error.errors())
    text = " ".join(str(error).split())
    if not text or not isinstance(error, ValueError | OSError | RuntimeError | MemoryError):
        text = f"{type(error).__name__}: {text} (DS_KI_VERBOSE=1 shows the traceback)"
    return "\n".join([text, *getattr(error, "__notes__", ())])


def _field_error(error: dict) -> str:
    message = error["msg"].removeprefix("Value error, ")
    return f"config key {'.'.join(map(str, error['loc']))!r}: {message}" if error["loc"] else message
