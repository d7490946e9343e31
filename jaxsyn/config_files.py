"""Loading of config files: a shipped config by name, a Python file, or a workdir's config.json."""

import json
import runpy
from collections.abc import Mapping
from pathlib import Path

from jaxsyn.config import schema
from jaxsyn.config.schema import Settings
from jaxsyn.errors import UserError

_PACKAGE_DIRECTORY = Path(__file__).parent
# `configs/` is inside the package in a wheel, and in the repository root in a checkout.
_IS_WHEEL = (_PACKAGE_DIRECTORY / "configs").is_dir()
SHIPPED_CONFIG_DIRECTORY = (_PACKAGE_DIRECTORY if _IS_WHEEL else _PACKAGE_DIRECTORY.parent) / "configs"


def list_shipped_configs() -> list[str]:
    """Returns the sorted names of the configs that are distributed with jaxsyn."""
    return sorted(config_path.stem for config_path in SHIPPED_CONFIG_DIRECTORY.glob("*.py"))


def read_config(name_or_path: str | Path) -> Settings:
    """Returns the validated settings of a config file, by dotted key.

    Args:
        name_or_path: The name of a shipped config, or the path of a JSON or Python file. A Python file must define
            `get_config()`, which returns a nested or dotted dictionary, or an `ml_collections.ConfigDict`.

    Raises:
        UserError: If the file is missing, cannot be loaded, or contains an invalid setting.
    """
    shipped_names = list_shipped_configs()
    config_path = (
        SHIPPED_CONFIG_DIRECTORY / f"{name_or_path}.py" if name_or_path in shipped_names else Path(name_or_path)
    )
    if not config_path.is_file():
        raise UserError(f"no config file {name_or_path}; the shipped configs are {', '.join(shipped_names)}")
    try:
        if config_path.suffix == ".json":
            settings = json.loads(config_path.read_bytes())
        else:
            module_globals = runpy.run_path(str(config_path))
            settings = module_globals["get_config"]()
    except Exception as error:  # user code can raise any exception
        raise UserError(f"cannot read {config_path}, which must be JSON or define get_config(): {error!r}") from None
    if hasattr(settings, "to_dict"):
        settings = settings.to_dict()
    if not isinstance(settings, Mapping):
        raise UserError(f"the config in {config_path} must be a dict of settings, not {type(settings).__name__}")
    return schema.validate_settings(settings)
