"""The Litestar app of the operations port."""

from litestar import Litestar
from litestar.datastructures import State

from bridge.actors.node import Node


def create_ops_app(node: Node) -> Litestar:
    return Litestar(
        [],
        state=State({"node": node}),
        openapi_config=None,
        logging_config=None,
        debug=False,
        pdb_on_exception=False,
    )
