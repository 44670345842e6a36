"""Optional dependencies, imported when first needed."""

import importlib
from types import ModuleType


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        remedy = f"in Hostler's checkout, run: pip install '.[{extra}]'"
        raise ImportError(f"this needs {module}, from the {extra} extra; {remedy}") from error
