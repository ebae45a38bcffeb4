"""`bridge call`: one request, and its response's payload on standard output."""

import argparse

from bridge.cli.shared.client_options import add_message, wants_json

add_arguments = add_message


def run(arguments: argparse.Namespace) -> int:
    from msgspec import Raw

    from bridge.cli.shared.client_input import read_message
    from bridge.cli.shared.client_output import indented, print_json
    from bridge.cli.shared.client_run import Deadline, connected_agent, run_command

    method, payload = read_message(arguments)

    async def call() -> None:
        deadline = Deadline(arguments.timeout)
        async with connected_agent(deadline) as agent:
            response = await agent.request_raw(
                agent.find(arguments.target),
                method,
                payload,
                timeout=deadline.remaining,
                message_id=arguments.message_id,
            )
        if wants_json(arguments):
            print_json(Raw(response))
        else:
            print(indented(response))

    return run_command(call())
