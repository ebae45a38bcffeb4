"""Which of the two distributions is installed: the whole bridge, or the client alone."""

from importlib.util import find_spec

NEEDS_SERVER = (
    "needs the server, which monkeycode-bridge-client leaves out; "
    "uninstall that, then install monkeycode-bridge"
)


def has_server() -> bool:
    # This looks for a file, since a folder that an uninstall left behind would pass for a package.
    return find_spec("bridge.settings") is not None
