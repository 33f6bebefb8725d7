"""From a command line to checked settings, and from a failure to a sentence and an exit code."""

import atexit
import gc
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING, NoReturn

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from pipeline.errors import UserError, storage_failure, without_credentials
from pipeline.run.signals import TERMINATED, stop_on_sigterm
from pipeline.settings.fit import FitSettings
from pipeline.settings.overrides import expanded, explain
from pipeline.settings.section import Section, validate

if TYPE_CHECKING:
    from pipeline.stages.fit import Fit

YOUNG_OBJECTS = 100_000


def launch[SettingsT: Section](job: str, kind: type[SettingsT], action: Callable[[SettingsT], None]) -> None:
    @hydra.main(config_path="../conf", config_name=job)
    def run(config: DictConfig) -> None:
        # Handled here too, before Hydra adds a report of its own.
        with _plain_failures():
            action(validate(kind, OmegaConf.to_container(config, resolve=True, throw_on_missing=True)))

    # Torch and Ray import a million objects that stay. Searching them for garbage would cost seconds.
    gc.set_threshold(YOUNG_OBJECTS)
    has_succeeded = False
    # Registered before the libraries' own handlers, and so run after them.
    atexit.register(lambda: has_succeeded and _succeed())
    # Hydra then raises its errors, where it would print them and exit.
    os.environ["HYDRA_FULL_ERROR"] = "1"
    stop_on_sigterm()
    with _plain_failures():
        sys.argv[1:] = [override for argument in sys.argv[1:] for override in expanded(argument)]
        run()
    has_succeeded = True


@contextmanager
def _plain_failures() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        word, code = (
            ("Terminated", 128 + signal.SIGTERM) if TERMINATED.is_set() else ("Interrupted", 128 + signal.SIGINT)
        )
        _exit(f"\nafnplus: {word}. The same command resumes.", code)
    except Exception as error:
        cause = error if isinstance(error, UserError) else storage_failure(error) or error
        if message := explain(cause):
            _exit(f"afnplus: {without_credentials(message)}", getattr(cause, "EXIT_CODE", UserError.EXIT_CODE))
        _exit(traceback.format_exc().rstrip(), 1)


def _exit(message: str, code: int) -> NoReturn:
    """At once. Ray has been shut down, and threads that still wait on it would stall or crash a normal exit."""
    with suppress(OSError):
        sys.stdout.flush()
    print(message, file=sys.stderr, flush=True)
    os._exit(code)


def _succeed() -> NoReturn:
    """A native thread that calls back while the interpreter is torn down would crash a job that has finished."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


def launch_stage(job: str, action: Callable[[Fit], None], kind: type[FitSettings] = FitSettings) -> None:
    """For `fit` and its stages, which share their settings."""

    def run(settings: FitSettings) -> None:
        from pipeline.stages.fit import Fit

        with closing(Fit(job, settings)) as fit:
            fit.repairing(lambda: action(fit))

    launch(job, kind, run)


def prepare_if_named(run: Fit) -> None:
    """A command that says nothing about data means whatever run.dir has been prepared with."""
    names_data = any(override.lstrip("+~").startswith("data") for override in HydraConfig.get().overrides.task)
    if names_data or run.settings.run.dir is None:
        run.prepare()
