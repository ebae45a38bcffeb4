"""The four actors, the runtime under them, and the node that supervises them.

A message's path: its sender's `ConnectionActor`, the `RouterActor`, then the target's
`ConnectionActor`, by way of both instances' `PubSubActor` if the target is elsewhere.
"""
