"""From Hydra's overrides to checked settings, for a command line and for a call from Python."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, cast

from hydra import compose, initialize_config_module
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from pipeline.errors import UserError, did_you_mean, without_credentials


def composed(job: str, overrides: Iterable[str], **given: Any) -> dict[str, Any]:
    """`given` are settings that no override's syntax can garble."""
    if isinstance(overrides, str | Mapping):
        raise UserError("overrides is a list of texts, such as ['train.epochs=4', 'towers=[afn]'].")
    # The caller may be a Hydra application of its own.
    callers = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with initialize_config_module("conf"):
            config = compose(job, [override for argument in overrides for override in expanded(argument)])
        config.merge_with(dict.fromkeys(given))
        return cast(dict, OmegaConf.to_container(config, resolve=True, throw_on_missing=True)) | given
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(without_credentials(str(explain(error)))) from None
    finally:
        GlobalHydra.instance().hydra = callers


def expanded(argument: str) -> list[str]:
    """@FILE stands for the overrides in it, one to a line. No shell sees them."""
    if not argument.startswith("@"):
        return [argument]
    try:
        lines = Path(argument[1:]).read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"Cannot read the overrides in {argument[1:]}: {error}") from error
    return [line for line in map(str.strip, lines) if line and not line.startswith("#")]


def explain(error: Exception) -> str | None:
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, OverrideParseException):
        return (
            f"Cannot read the override {error.override}. Write SETTING=VALUE, and quote a value "
            "with special characters twice, as in \"data.train='logs/dt=2026-03-07'\"."
        )
    if isinstance(error, MissingConfigException) and error.options:
        return f"There is no {error.missing_cfg_file}. The choices are {', '.join(error.options)}."
    cause = error.__cause__
    if isinstance(cause, ConfigAttributeError | ConfigKeyError) and isinstance(cause.parent_node, DictConfig):
        known = map(str, cause.parent_node.keys())
        return f"There is no setting {cause.full_key}.{did_you_mean(str(cause.key), known)}"
    if isinstance(error, OmegaConfBaseException) and "Missing mandatory value" in str(error):
        return f"{error.full_key} must be set."
    if isinstance(error, HydraException | OmegaConfBaseException):
        return " ".join(str(part).splitlines()[0] for part in (error, cause) if part)
    return None
