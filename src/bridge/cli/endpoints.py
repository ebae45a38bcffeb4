"""`bridge endpoints`: calls the management API. It registers no endpoint of its own."""

import argparse

from bridge.cli.shared.client_options import TARGET, add_json_flag

ACTIONS = {
    "list": "list all endpoints, revoked ones too (the default)",
    "show": "show one endpoint",
    "rename": "set or clear an endpoint's alias",
    "revoke": "disconnect an endpoint and keep it out; its login stays valid",
    "restore": "let a revoked endpoint connect again",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_json_flag(parser)
    actions = parser.add_subparsers(dest="action", metavar="ACTION")
    for name, summary in ACTIONS.items():
        action = actions.add_parser(name, help=summary, description=summary)
        add_json_flag(action, argparse.SUPPRESS)  # A default would undo a --json before the action.
        if name != "list":
            action.add_argument("target", metavar="TARGET", help=TARGET)
        if name == "rename":
            action.add_argument("alias", metavar="ALIAS", help="the new name, or '' to clear it")


def run(arguments: argparse.Namespace) -> int:
    from bridge.cli.shared.client_run import run_command

    return run_command(_manage(arguments))


async def _manage(arguments: argparse.Namespace) -> None:
    from bridge.cli.shared.client_output import details, print_json, print_table
    from bridge.client import Management, find_endpoint, printable
    from bridge.protocol.rest import RevokedEndpoint

    async with Management() as api:
        endpoints = await api.list()
        one = find_endpoint(endpoints, arguments.target) if "target" in arguments else None
        if one and arguments.action == "rename":
            one = await api.rename(one.machine_id, arguments.alias)
        elif one and arguments.action == "revoke":
            one = await api.revoke(one.machine_id)
        elif one and arguments.action == "restore":
            one = await api.restore(one.machine_id)

    if arguments.json:
        print_json(one or endpoints)
    elif one:
        print_table(details(one).items())
        if isinstance(one, RevokedEndpoint):
            print(f"\n{printable(one.notice)}")
    elif endpoints:
        # The name comes last: it may be long, or written from right to left.
        columns = "Machine id", "Status", "Platform", "Last seen", "Name"
        rows = [[row[column] for column in columns] for row in map(details, endpoints)]
        print_table([[column.upper() for column in columns], *rows])
    else:
        print("No endpoint has connected yet.")
