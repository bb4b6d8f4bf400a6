"""Transom needs no torchvision, but transformers imports it wherever it is installed."""

import importlib
import logging
import sys

logger = logging.getLogger(__name__)


def hide_broken_torchvision() -> None:
    """Makes a torchvision that cannot be imported look absent. Call it before loading transformers' vision code."""
    try:
        importlib.import_module("torchvision")
    except Exception as error:  # a build for another torch raises RuntimeError, among others
        if isinstance(error, ModuleNotFoundError) and error.name == "torchvision":
            return
        logger.warning("torchvision does not import (%s); Transom does not need it, and goes on without", error)
        sys.modules["torchvision"] = None  # type: ignore[assignment]
        _forget_that_it_was_found()


def _forget_that_it_was_found() -> None:
    from transformers.utils import import_utils

    for name, check in vars(import_utils).items():
        if name.startswith("is_torchvision") and hasattr(check, "cache_clear"):
            check.cache_clear()
