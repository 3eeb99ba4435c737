"""Signatures and command lines as data, described in the same way for the release and for today's code."""

import inspect

import typer.main


def parameters(function):
    """[name, kind] for each parameter, and its default if it has one."""
    described = []
    for each in inspect.signature(function).parameters.values():
        default = [] if each.default is each.empty else [repr(getattr(each.default, "name", each.default))]
        described.append([each.name, each.kind.name, *default])
    return described


def incompatibilities(old, new):
    """Why a call that fits the parameters `old` may fail with `new`, or mean something else."""
    places = {name: place for place, (name, *_) in enumerate(new)}
    found = []
    for place, (name, kind, *default) in enumerate(old):
        if name not in places:
            found.append(f"{name} is gone")
            continue
        _, new_kind, *new_default = new[places[name]]
        if new_kind not in (kind, "POSITIONAL_OR_KEYWORD"):
            found.append(f"{name} was {kind} and is {new_kind}")
        elif "POSITIONAL" in kind and places[name] != place:
            found.append(f"{name} has moved")
        if default and new_default != default:
            found.append(f"the default of {name} was {default[0]}")
    known = {name for name, *_ in old}
    required = [name for name, kind, *default in new if not default and not kind.startswith("VAR_")]
    return found + [f"{name} is new and has no default" for name in required if name not in known]


def command_options():
    from mxgen.cli.app import app

    commands = typer.main.get_command(app).commands
    return {
        name: sorted(
            flag for each in command.params for flag in each.opts + each.secondary_opts if flag.startswith("-")
        )
        for name, command in commands.items()
    }
