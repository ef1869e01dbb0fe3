"""Loads a configuration whole: read, parsed, checked, and its hooks imported."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rmgr.master.notices.delivery import check_services
from rmgr.master.strangers import unknown_names
from rmgr.model.config import Config
from rmgr.model.configfile import parse_config
from rmgr.model.configvalues import at
from rmgr.model.errors import Refusal, invalid, nearest
from rmgr.model.limits import MAX_CONFIG_BYTES
from rmgr.model.textfile import read_text
from rmgr.policy.checks import check_config


@dataclass(frozen=True)
class Loaded:
    text: str
    config: Config
    warnings: list[str]
    # The `order_hosts` function of each parallel environment that has one.
    hooks: dict[str, Callable[..., Any]]


def load_text(text: str) -> Loaded:
    config = parse_config(text)
    warnings = check_config(config)
    hooks = {}
    for name, pe in config.pes.items():
        if pe.order_hosts is not None:
            with at("pes", name, "order_hosts"):
                hooks[name] = _import_hook(pe.order_hosts)
    return Loaded(text, config, warnings, hooks)


def load_file(path: str) -> Loaded:
    try:
        loaded = load_text(read_text(path, "the configuration", MAX_CONFIG_BYTES))
        check_services(loaded.config)
    except Refusal as refusal:
        raise Refusal("invalid_config", f"{path}: {refusal.message}") from None
    loaded.warnings.extend(unknown_names(loaded.config))
    return loaded


def _import_hook(reference: str) -> Callable[..., Any]:
    module_name, _, function_name = reference.partition(":")
    # A module written since the master started must be found by a reload.
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        raise invalid(f"cannot import {module_name}: {type(error).__name__}: {error}") from None
    function: object = getattr(module, function_name, None)
    if not callable(function):
        functions = [name for name, value in vars(module).items() if callable(value)]
        raise invalid(f"{module_name} has no function {function_name}{nearest(function_name, functions)}")
    return function
