"""Reaches torch's private names, and says what to do where one is gone."""

import importlib
from types import ModuleType
from typing import Any

import torch
import triton

TESTED = "torch 2.11 to 2.16, with Triton 3.6 to 3.9"


class MissingAPI(AttributeError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"triton_ops needs {name}, which torch {torch.__version__} with Triton {triton.__version__} "
            f"lacks. Upgrade triton_ops, or use what it is tested on: {TESTED}."
        )


class _Module:
    """It keeps what it finds, so a second lookup costs no more than a module's."""

    def __init__(self, module: ModuleType) -> None:
        self.__module = module

    def __getattr__(self, name: str) -> Any:
        path = f"{self.__module.__name__}.{name}"
        try:
            found = (
                vars(self.__module)[name] if name in vars(self.__module) else importlib.import_module(path)
            )
        except ImportError as error:
            raise MissingAPI(path) from error
        setattr(self, name, _Module(found) if isinstance(found, ModuleType) else found)
        return vars(self)[name]


_torch: Any = _Module(torch)
_C: Any = _torch._C
