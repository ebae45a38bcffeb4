"""Gives the server commands a flag for each setting, and one-line error messages."""

import argparse
import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import fields
from difflib import get_close_matches

from bridge.cli import EXIT_USAGE, CommandError
from bridge.settings import MIB, PATH, SIZE, SWITCH, BadSetting, Settings, flag, variable
from bridge.variables import FILE_SUFFIX, BadVariable, file_of, read_variable

ALL_SETTINGS = tuple(setting.name for setting in fields(Settings))
# The endpoint commands read these, and may share a shell with the server.
_CLIENT_VARIABLES = "url", "url_file", "cookie", "cookie_file", "ca_file", "client_dir"


def add_settings(parser: argparse.ArgumentParser, names: Collection[str] = ALL_SETTINGS) -> None:
    group = parser.add_argument_group(
        "settings",
        "Each has a variable too: --redis-url is BRIDGE_REDIS_URL, or the content of the file "
        "in BRIDGE_REDIS_URL_FILE. The flag wins.",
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
    from_files = set()
    for setting in fields(Settings):
        if hasattr(arguments, name := setting.name):
            if (text := getattr(arguments, name)) is None:
                text = read_variable(variable(name), is_path=setting.metadata["form"] is PATH)
                if file_of(variable(name)):
                    from_files.add(name)
            fixed[name] = text or fixed.get(name, "")
    try:
        return Settings.from_text(fixed)
    except BadSetting as error:
        name, rule = error.args
        if name in from_files:
            raise BadSetting(name, f"{rule}; it came from {variable(name)}{FILE_SUFFIX}") from None
        raise


def unknown_variables() -> Iterator[tuple[str, str]]:
    """Yield each `BRIDGE_` variable that nothing reads, with advice."""
    known = [*ALL_SETTINGS, *(name + FILE_SUFFIX.lower() for name in ALL_SETTINGS)]
    for name in sorted(os.environ.keys() - map(variable, [*known, *_CLIENT_VARIABLES])):
        # A line such as `NAME: url?a=b` in an environment file puts a secret into the name.
        name = re.sub(r"(?s)([^\w .-]).*", r"\1", name)
        prefix, _, rest = name.lower().partition("_")
        if prefix == "bridge" and rest:
            meant = get_close_matches(rest, known, 1, cutoff=0.85)
            yield name, f"Did you mean {variable(meant[0])}?" if meant else "It is ignored."


@contextmanager
def one_line_errors() -> Iterator[None]:
    from bridge.store.errors import StoreUnavailable

    try:
        yield
    except (BadSetting, BadVariable) as error:
        raise CommandError(str(error), EXIT_USAGE) from None
    except StoreUnavailable as error:
        raise CommandError(str(error)) from None
