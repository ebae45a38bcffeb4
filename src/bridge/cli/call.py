"""`bridge call`: sends one request, and prints the response's payload or a stream's items."""

import argparse

from bridge.cli import EXIT_USAGE, CommandError
from bridge.cli.shared.client_options import add_message, read_payload


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_message(parser)
    parser.add_argument(
        "--stream",
        action="store_true",
        help="open a stream, and print each item as a line of JSON; --timeout covers only opening",
    )


def run(arguments: argparse.Namespace) -> int:
    from msgspec import Raw

    from bridge.cli.shared.client_output import indented, print_json, print_json_lines
    from bridge.cli.shared.client_run import Deadline, connected_agent, run_command

    if arguments.stream and arguments.message_id:
        raise CommandError("--message-id does not apply to --stream", EXIT_USAGE)
    payload = read_payload(arguments)

    async def stream() -> None:
        deadline = Deadline(arguments.timeout)
        async with connected_agent(deadline) as agent:
            target = agent.find(arguments.target)
            await print_json_lines(
                agent.stream_raw(target, arguments.method, payload, timeout=deadline.remaining)
            )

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

    return run_command(stream() if arguments.stream else call())
