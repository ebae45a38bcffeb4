"""`bridge call`: sends one request, and prints the response's payload."""

import argparse

from bridge.cli.shared.client_options import add_message, read_payload

add_arguments = add_message


def run(arguments: argparse.Namespace) -> int:
    from msgspec import Raw

    from bridge.cli.shared.client_output import indented, print_json
    from bridge.cli.shared.client_run import Deadline, connected_agent, run_command

    payload = read_payload(arguments)

    async def call() -> None:
        deadline = Deadline(arguments.timeout)
        async with connected_agent(deadline) as agent:
            response = await agent.request_raw(
                agent.find(arguments.target),
                arguments.method,
                payload,
                timeout=deadline.remaining,
                message_id=arguments.message_id,
            )
        if arguments.json:
            print_json(Raw(response))
        else:
            print(indented(response))

    return run_command(call())
