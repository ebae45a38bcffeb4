"""Parses the command line without ever repeating a value, since any of them may be a secret."""

import argparse
import re
from typing import NoReturn

# These are argparse's messages that quote a value. The two groups are the parts to keep.
_QUOTING = (
    r"(argument \S+: invalid choice): .*( \(choose from .*)",
    r"(ambiguous option: [^=]*)=.*( could match .*)",
    r"(argument \S+: (?:invalid \w+ value|ignored explicit argument)).*()",
)


class Parser(argparse.ArgumentParser):
    """argparse makes the parsers of subcommands from this class too."""

    def parse(self) -> argparse.Namespace:
        arguments, extra = self.parse_known_args()
        if extra:
            names = (word.partition("=")[0] for word in extra)
            shown = (n if re.fullmatch(r"--[a-z][a-z-]*|-[a-zA-Z]", n) else "..." for n in names)
            self.error(
                f"unrecognized arguments: {' '.join(shown)} "
                "(values are not shown; put quotes around a value that holds spaces)"
            )
        return arguments

    def error(self, message: str) -> NoReturn:
        for pattern in _QUOTING:
            if found := re.fullmatch(pattern, message, re.DOTALL):
                message = found[1] + found[2]
        if "invalid choice" in message:
            message += "; flags go after the command"
        super().error(message)
