"""One module per engine, each imported only in the environment that has its library."""

from importlib import import_module

from ..catalog import Engine
from .base import Runner


def runner_class(engine: Engine) -> type[Runner]:
    return import_module(f"{__name__}.{engine.module}").RUNNER
