"""Switches on the support for peft and for transformers' saving, once a process has that library and a packed layer."""

from __future__ import annotations

import functools
import importlib
import sys

import torch


def watch_for_libraries() -> None:
    """Neither has a registry for other libraries' layers, and importing them takes seconds that programs can save."""
    if "peft" in sys.modules:
        _install("peft")
    _install_saving()
    _watch_registrations()


@functools.cache
def _watch_registrations() -> None:
    torch.nn.modules.module.register_module_module_registration_hook(_on_registration)


def _on_registration(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
    """peft makes a model the child of one of its own modules before it changes any layer."""
    if torch.compiler.is_dynamo_compiling():  # slicing a ModuleList registers its modules
        return
    if type(parent).__module__.startswith("peft."):
        _install("peft")
    _install_saving()


def _install_saving() -> None:
    if hasattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel"):
        _install("transformers.saving")


@functools.cache
def _install(integration: str) -> None:
    importlib.import_module(f"mxgen.integrations.{integration}").install()
