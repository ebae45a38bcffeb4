"""`bridge send`: sends one event. Success means that the bridge routed it, not that it arrived."""

import argparse

from bridge.cli.shared.client_options import add_message, read_payload

add_arguments = add_message


def run(arguments: argparse.Namespace) -> int:
    from bridge.cli.shared.client_output import print_json
    from bridge.cli.shared.client_run import Deadline, connected_agent, run_command
    from bridge.client import NotDelivered, OutcomeUnknown

    payload = read_payload(arguments)

    async def send() -> None:
        refusals: list[NotDelivered] = []
        deadline = Deadline(arguments.timeout)
        async with connected_agent(deadline) as agent:
            agent.on_refused(refusals.append)
            target = agent.find(arguments.target)
            sent = await agent.send(
                target, arguments.method, payload, message_id=arguments.message_id
            )
            # The bridge acknowledges nothing, but it sends any refusal before it answers a close.
            is_confirmed = await agent.close(deadline.remaining)
        for refusal in refusals:
            if refusal.message_id == sent:
                raise refusal
        if not is_confirmed:
            raise OutcomeUnknown("the bridge did not confirm that it had routed the event", sent)
        if arguments.json:
            print_json({"message_id": sent, "target": target.machine_id})

    return run_command(send())
