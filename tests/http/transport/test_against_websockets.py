"""Our frame handling beside the `websockets` parser, on generated frames cut at random points."""

import asyncio
from itertools import pairwise, zip_longest
from unittest.mock import Mock

from hypothesis import given, settings
from hypothesis import strategies as st
from websockets.protocol import OPEN, SERVER, Protocol

from bridge.actors.connection.valve import Valve
from bridge.http.transport.parser_pool import ParserPool
from bridge.http.transport.websocket import WebSocket
from tests.http.transport.echo import Echo
from tests.support import raw
from tests.support.raw import BINARY, CLOSE, CONTINUATION, PING, PONG, TEXT, frame
from tests.support.wire import MAX_FRAME

small = st.binary(max_size=125)
texts = st.text(max_size=40).map(str.encode) | st.builds(
    lambda letter, size: letter * size,
    st.sampled_from([b"a", b"b"]),
    st.sampled_from([125, 126, 65_535, 65_536, MAX_FRAME]),
)
controls = st.builds(frame, small, st.sampled_from([PING, PONG]))


@st.composite
def messages(draw):
    """In one frame or several, with control frames between them."""
    opcode = draw(st.sampled_from([TEXT, TEXT, TEXT, BINARY]))
    data = draw(texts)
    cuts = [0, *sorted(draw(st.lists(st.integers(0, len(data)), max_size=3))), len(data)]
    return b"".join(
        frame(data[start:end], CONTINUATION if n else opcode, fin=n == len(cuts) - 2)
        + draw(st.just(b"") | controls)
        for n, (start, end) in enumerate(pairwise(cuts))
    )


close_codes = st.integers(990, 1020) | st.integers(2995, 3005) | st.integers(4995, 5005)
endings = st.one_of(
    st.just(b""),
    st.builds(lambda code, why: frame(code.to_bytes(2) + why, CLOSE), close_codes, st.just(b"bye")),
    st.builds(frame, st.sampled_from([b"", b"\x03", b"\x03\xe8\xff"]), st.just(CLOSE)),
    st.builds(frame, st.binary(max_size=8)),
    st.builds(frame, st.just(b"a"), st.integers(0, 15), fin=st.booleans(), rsv=st.integers(0, 1)),
    st.builds(frame, small, rsv=st.integers(1, 7)),
    st.builds(frame, small, masked=st.just(False)),
    st.just(frame(b"x" * 126, PING)),
    st.just(frame(b"a" * (MAX_FRAME + 1))),
    st.just(frame(b"a" * MAX_FRAME, fin=False) + frame(b"a", CONTINUATION)),
)
runs = st.lists(messages() | controls, max_size=4).map(b"".join)
streams = st.tuples(runs, endings, runs).map(b"".join)


@st.composite
def cut_streams(draw):
    stream = draw(streams)
    cuts = draw(st.lists(st.integers(0, len(stream)) | st.integers(0, 20), max_size=8))
    return [stream[start:end] for start, end in pairwise([0, *sorted(cuts), len(stream)])]


def according_to_websockets(stream):
    """The whole messages, the pings, and the close code that the server should send."""
    # Its own size limit would count a ping between fragments as part of the message.
    protocol = Protocol(SERVER, state=OPEN, max_size=None)
    protocol.receive_data(stream)
    found, pings, parts = [], [], []
    for event in protocol.events_received():
        if event.opcode == PING:
            pings.append(bytes(event.data))
        elif event.opcode < CLOSE:
            parts.append(event)
            if sum(len(part.data) for part in parts) > MAX_FRAME:
                return found, pings, 1009
            if event.fin:
                found.append((parts[0].opcode, b"".join(part.data for part in parts)))
                parts = []
                if found[-1][0] == TEXT and not is_utf8(found[-1][1]):
                    return found[:-1], pings, 1007
    if protocol.close_sent and "incomplete fragmented" in protocol.close_sent.reason:
        return found, pings, None  # It refuses a close between fragments, which the RFC allows.
    return found, pings, protocol.close_sent.code if protocol.close_sent else "open"


def is_utf8(data):
    return data.decode(errors="ignore").encode() == data


class Peer:
    """One of our sockets with the echo behind it, on a transport that only records."""

    def __init__(self, parsers):
        self.transport = Mock(is_closing=lambda: False, get_write_buffer_size=lambda: 0)
        self.transport.get_extra_info().fileno.return_value = -1
        self.websocket = Echo(WebSocket(self.transport, parsers, Valve())).websocket

    def feed(self, data):
        while data:
            buffer = self.websocket.get_buffer(-1)
            count = min(len(buffer), len(data))
            buffer[:count], data = data[:count], data[count:]
            self.websocket.buffer_updated(count)

    async def outcome(self):
        reader = asyncio.StreamReader()
        reader.feed_data(b"".join(call.args[0] for call in self.transport.write.call_args_list))
        reader.feed_eof()
        found, pongs, code = [], [], "open"
        while not reader.at_eof():
            opcode, payload = await raw.read_frame(reader)
            if opcode == CLOSE:
                code = int.from_bytes(payload) or 1005
            elif opcode == PONG:
                pongs.append(payload)
            elif opcode != PING:
                found.append((opcode, payload))
        return found, pongs, code


@settings(max_examples=400)
@given(cut_streams(), cut_streams())
def test_two_sockets_that_share_parsers_each_agree_with_websockets(first, second):
    async def compare():
        parsers = ParserPool(1 << 30)
        peers = Peer(parsers), Peer(parsers)
        for pieces in zip_longest(first, second, fillvalue=b""):
            for peer, piece in zip(peers, pieces, strict=True):
                peer.feed(piece)
        for peer, pieces in zip(peers, (first, second), strict=True):
            found, pings, code = according_to_websockets(b"".join(pieces))
            ours = await peer.outcome()
            assert ours == (found, pings, code or ours[2])

    asyncio.run(compare())
