"""`bridge send`: one event. Success means that the bridge took it, not that it arrived."""

import argparse

from bridge.cli.shared.client_options import add_message, wants_json

add_arguments = add_message


def run(arguments: argparse.Namespace) -> int:
    from bridge.cli.shared.client_input import read_message
    from bridge.cli.shared.client_output import print_json
    from bridge.cli.shared.client_run import Deadline, connected_agent, run_command
    from bridge.client import NotDelivered, OutcomeUnknown

    method, payload = read_message(arguments)

    async def send() -> None:
        refusals: list[NotDelivered] = []
        deadline = Deadline(arguments.timeout)
        async with connected_agent(deadline) as agent:
            agent.on_refused(refusals.append)
            target = agent.find(arguments.target)
            sent = await agent.send(target, method, payload, message_id=arguments.message_id)
            # The bridge acknowledges nothing, but it sends any refusal before it answers a close.
            is_settled = await agent.close(deadline.remaining)
        for refusal in refusals:
            if refusal.message_id == sent:
                raise refusal
        if not is_settled:
            raise OutcomeUnknown("the bridge did not confirm that it had routed the event", sent)
        if wants_json(arguments):
            print_json({"message_id": sent, "target": target.machine_id})

    return run_command(send())
