"""Switches on the support for peft once a process has both a packed layer and peft, whichever comes first."""

from __future__ import annotations

import functools
import sys

import torch


def watch_for_peft() -> None:
    """peft has no registry for other libraries' layers, and importing it takes seconds that most programs can save."""
    if "peft" in sys.modules:
        _install()
    else:
        _watch_registrations()


@functools.cache
def _watch_registrations() -> None:
    torch.nn.modules.module.register_module_module_registration_hook(_on_registration)


def _on_registration(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
    """peft makes a model the child of one of its own modules before it changes any layer."""
    if type(parent).__module__.startswith("peft."):
        _install()


@functools.cache
def _install() -> None:
    from mxgen.integrations.peft import install

    install()
