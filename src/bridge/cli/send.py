"""`bridge send`: one event. Success means that the bridge took it, not that it arrived."""

import argparse
from contextlib import suppress

from bridge.cli.client_options import add_message, wants_json

add_arguments = add_message


def run(arguments: argparse.Namespace) -> int:
    from bridge.cli.client_input import read_message
    from bridge.cli.client_output import print_json
    from bridge.cli.client_run import own_agent, run_command
    from bridge.client import NotDelivered, OutcomeUnknown, RemoteError

    method, payload = read_message(arguments)

    async def send() -> None:
        refusals: list[NotDelivered] = []
        async with own_agent("cli", arguments.timeout) as agent, agent:
            agent.on_refused(refusals.append)
            target = agent.find(arguments.target)
            sent = await agent.send(target, method, payload, message_id=arguments.message_id)
            # The bridge acknowledges nothing, but it routes in order. Once a request to ourselves
            # is answered, if only with "no such method", it has had its chance to refuse.
            try:
                with suppress(RemoteError):
                    await agent.request(agent.machine_id, "flush", timeout=arguments.timeout)
            except (NotDelivered, OutcomeUnknown):
                if not refusals:
                    raise OutcomeUnknown("the bridge did not answer after it", sent) from None
        for refusal in refusals:
            if refusal.message_id == sent:
                raise refusal
        if wants_json(arguments):
            print_json({"message_id": sent, "target": target.machine_id})

    return run_command(send())
