"""Gives the server commands a flag for each setting, and one-line error messages."""

import argparse
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import fields

from bridge.cli import EXIT_USAGE, CommandError
from bridge.settings import MIB, SIZE, SWITCH, BadSetting, Settings, flag, variable

ALL_SETTINGS = tuple(setting.name for setting in fields(Settings))


def add_settings(parser: argparse.ArgumentParser, names: Collection[str] = ALL_SETTINGS) -> None:
    group = parser.add_argument_group(
        "settings", "Each has a variable too: --log-level is BRIDGE_LOG_LEVEL. The flag wins."
    )
    for setting in fields(Settings):
        if setting.name in names:
            form, default = setting.metadata["form"], setting.default
            shown = f"{default // MIB}MiB" if form is SIZE else default  # type: ignore[operator]
            group.add_argument(
                flag(setting.name),
                metavar=form.metavar,
                help=setting.metadata["meaning"] + (f" (default: {shown})" if default else ""),
                nargs="?" if form is SWITCH else None,
                const="on" if form is SWITCH else None,
            )


def read_settings(arguments: argparse.Namespace, **fixed: str) -> Settings:
    """Read each of this command's settings from its flag, else its variable, else `fixed`."""
    for name in ALL_SETTINGS:
        if hasattr(arguments, name):
            given = getattr(arguments, name)
            text = os.environ.get(variable(name), "") if given is None else given
            fixed[name] = text or fixed.get(name, "")
    return Settings.from_text(fixed)


@contextmanager
def one_line_errors() -> Iterator[None]:
    from bridge.store.errors import StoreUnavailable

    try:
        yield
    except BadSetting as error:
        raise CommandError(str(error), EXIT_USAGE) from None
    except StoreUnavailable as error:
        raise CommandError(str(error)) from None
