"""Our TLS transport on real sockets, against the standard library's client."""

import asyncio
import socket
import ssl
import threading
from random import Random
from types import SimpleNamespace

import pytest
import uvloop

from bridge.http.transport import tls_transport
from bridge.http.transport.tls_transport import TlsPort, TlsTransport
from bridge.server.tls import load_tls

PATIENCE = 30


class Peer(asyncio.BufferedProtocol):
    """The protocol above TLS. It echoes, and stops reading while it cannot write."""

    def __init__(self, room=4096):
        self.buffer, self.received = memoryview(bytearray(room)), bytearray()
        self.events, self.is_blocked = [], False
        self.was_blocked, self.lost = threading.Event(), threading.Event()

    def connection_made(self, transport):
        self.transport = transport

    def get_buffer(self, sizehint):
        return self.buffer

    def buffer_updated(self, nbytes):
        if self.is_blocked:
            self.events.append("read while paused")
        self.received += self.buffer[:nbytes]
        self.answer(bytes(self.buffer[:nbytes]))

    def answer(self, data):
        self.transport.write(data)

    def pause_writing(self):
        self.is_blocked = True
        self.transport.pause_reading()
        self.was_blocked.set()

    def resume_writing(self):
        self.is_blocked = False
        self.transport.resume_reading()

    def eof_received(self):
        self.events.append("eof")

    def connection_lost(self, exc):
        self.events.append("lost")
        self.lost.set()


class Pausing(Peer):
    """Pauses at random, and resumes at once, on the next turn or a little later."""

    def __init__(self, dice):
        super().__init__(dice.choice([100, 1024, 16_384, 200_000]))
        self.dice = dice

    def answer(self, data):
        loop, choice = asyncio.get_running_loop(), self.dice.randrange(8)
        if choice < 3:
            self.pause_writing()
            later = loop.call_soon, lambda resume: loop.call_later(0.001, resume)
            (*later, lambda resume: resume())[choice](self.resume_writing)


class Port:
    """One event loop in a thread, so that a test can use blocking clients."""

    def __init__(self, certificate):
        context = load_tls(SimpleNamespace(tls_cert=certificate.cert, tls_key=certificate.key))
        self.shared, self.trust = TlsPort(SimpleNamespace(context=context)), certificate.context
        self.loop, self.errors = uvloop.new_event_loop(), []
        self.loop.set_exception_handler(lambda _loop, error: self.errors.append(error))
        self.sockets, self.peers = [], []

    def connect(self, peer):
        """A bare socket to this peer. The kernel buffers little in either direction."""
        with socket.create_server(("127.0.0.1", 0)) as listening:
            client = socket.socket()
            for each in listening, client:
                each.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65_536)
                each.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 65_536)
            client.settimeout(PATIENCE)
            client.connect(listening.getsockname())
            opening = self.loop.connect_accepted_socket(
                lambda: TlsTransport(self.shared, peer), listening.accept()[0]
            )
        asyncio.run_coroutine_threadsafe(opening, self.loop).result(PATIENCE)
        self.sockets.append(client)
        self.peers.append(peer)
        return client

    def secure(self, peer):
        client = self.trust.wrap_socket(
            self.connect(peer), server_hostname="localhost", suppress_ragged_eofs=False
        )
        self.sockets.append(client)
        return client


@pytest.fixture(params=[ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3], ids=["1.2", "1.3"])
def port(request, certificate):
    port = Port(certificate)
    port.shared.certificate.context.maximum_version = request.param
    thread = threading.Thread(target=port.loop.run_forever)
    thread.start()
    yield port
    for each in port.sockets:
        each.close()
    all_ended = all(peer.lost.wait(PATIENCE) for peer in port.peers)
    port.loop.call_soon_threadsafe(port.loop.stop)
    thread.join()
    port.loop.close()
    assert all_ended and not port.errors


class ManualClient:
    """A client whose records the test sends itself, so that it can cut or damage them."""

    def __init__(self, port, peer):
        self.peer, self.socket = peer, port.connect(peer)
        self.incoming, self.outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self.tls = port.trust.wrap_bio(self.incoming, self.outgoing, server_hostname="localhost")

    def complete(self, operation):
        while True:
            try:
                return operation()
            except ssl.SSLWantReadError:
                if self.outgoing.pending:
                    self.socket.sendall(self.outgoing.read())
                data = self.socket.recv(65_536)
                assert data, "the link ended without close_notify or an alert"
                self.incoming.write(data)

    def encrypt(self, data):
        self.complete(self.tls.do_handshake)
        self.tls.write(data)
        return self.outgoing.read()

    def read(self):
        return self.complete(self.tls.read)


def read_to_close_notify(client):
    return b"".join(iter(lambda: client.recv(65_536), b""))


def is_echoed(client):
    client.sendall(b"hello")
    return client.recv(5) == b"hello"


@pytest.mark.parametrize("seed", range(3))
def test_sockets_that_pause_in_the_middle_of_records_each_get_their_own_bytes(port, seed):
    dice, sent, unsent = Random(seed), {}, {}
    for _ in range(6):
        client = ManualClient(port, Pausing(Random(dice.random())))
        pieces = [dice.randbytes(dice.choice([1, 100, 16_384, 40_000])) for _ in range(10)]
        sent[client.peer], unsent[client] = b"".join(pieces), b"".join(map(client.encrypt, pieces))
        with pytest.raises(ssl.SSLWantReadError):
            client.tls.unwrap()
        unsent[client] += client.outgoing.read()
    while unsent:
        client, size = dice.choice(list(unsent)), dice.choice([1, 5, 1000, 50_000])
        client.socket.sendall(unsent[client][:size])
        unsent[client] = unsent[client][size:]
        if not unsent[client]:
            del unsent[client]
    for peer, data in sent.items():
        assert peer.lost.wait(PATIENCE)
        assert peer.received == data
        assert peer.events == ["eof", "lost"]


def test_handshakes_may_overlap(port):
    clients = [ManualClient(port, Peer()) for _ in range(5)]
    for client in clients:
        with pytest.raises(ssl.SSLWantReadError):
            client.tls.do_handshake()
        client.socket.sendall(client.outgoing.read())
        client.incoming.write(client.socket.recv(65_536))
    clients.pop(2).socket.close()
    for number, client in enumerate(reversed(clients)):
        client.socket.sendall(client.encrypt(b"%d" % number))
        assert client.read() == b"%d" % number


def test_a_client_that_does_not_read_is_slowed_and_loses_nothing(port):
    client, data = ManualClient(port, peer := Peer()), Random(0).randbytes(3_000_000)
    sender = threading.Thread(target=client.socket.sendall, args=[client.encrypt(data)])
    sender.start()
    assert peer.was_blocked.wait(PATIENCE)
    assert is_echoed(port.secure(Peer()))
    assert len(peer.received) < len(data) / 2
    echoed = bytearray()
    while len(echoed) < len(data):
        echoed += client.read()
    sender.join()
    assert echoed == data and not peer.events


class Closing(Peer):
    LAST_WORDS = Random(0).randbytes(1_000_000)

    def answer(self, data):
        self.transport.write(self.LAST_WORDS)
        self.transport.close()
        self.transport.write(b"too late")


def test_a_close_delivers_all_that_was_written_though_the_client_keeps_sending(port):
    client = port.secure(peer := Closing())
    client.sendall(b"x" * 1_000_000)
    assert read_to_close_notify(client) == Closing.LAST_WORDS
    client.unwrap().close()
    assert peer.lost.wait(PATIENCE)
    assert peer.events == ["lost"]


def test_a_close_ends_even_if_the_client_never_reads(port, monkeypatch):
    monkeypatch.setattr(tls_transport, "SHUTDOWN_SECONDS", 0.05)
    port.secure(peer := Closing()).sendall(b"x")
    assert peer.lost.wait(PATIENCE)


def test_close_notify_is_answered(port):
    client = port.secure(peer := Peer())
    assert is_echoed(client)
    assert client.unwrap().recv(1) == b""
    assert peer.lost.wait(PATIENCE) and peer.events == ["eof", "lost"]


def test_a_record_that_is_cut_short_is_not_passed_on(port):
    client = ManualClient(port, peer := Peer())
    client.socket.sendall(client.encrypt(b"whole") + client.encrypt(b"partial")[:-1])
    client.socket.shutdown(socket.SHUT_WR)
    assert peer.lost.wait(PATIENCE)
    assert peer.received == b"whole" and peer.events == ["eof", "lost"]


def test_a_damaged_record_ends_only_its_own_connection(port):
    bystander, client = port.secure(Peer()), ManualClient(port, peer := Peer())
    whole, damaged, after = (bytearray(client.encrypt(text)) for text in (b"a", b"b", b"c"))
    damaged[-1] ^= 1
    client.socket.sendall(whole + damaged + after)
    with pytest.raises(ssl.SSLError, match="BAD_RECORD_MAC"):
        while True:
            assert client.read() == b"a"
    assert peer.lost.wait(PATIENCE) and peer.received == b"a"
    assert is_echoed(bystander)


def test_plain_http_ends_only_its_own_connection(port):
    bystander = port.secure(Peer())
    port.connect(peer := Peer()).sendall(b"GET / HTTP/1.1\r\n\r\n")
    assert peer.lost.wait(PATIENCE) and not peer.received
    assert is_echoed(bystander)


@pytest.mark.parametrize("failing_read", [1, 2], ids=["at once", "after a pause"])
def test_a_protocol_that_fails_ends_only_its_own_connection(port, failing_read):
    class Failing(Peer):
        def answer(self, data):
            if len(self.received) == failing_read:
                raise ZeroDivisionError
            self.transport.pause_reading()
            asyncio.get_running_loop().call_soon(self.transport.resume_reading)

    bystander, client = port.secure(Peer()), ManualClient(port, peer := Failing(room=1))
    client.socket.sendall(client.encrypt(b"abc") + client.encrypt(b"def"))
    assert peer.lost.wait(PATIENCE)
    assert is_echoed(bystander)
    assert isinstance(port.errors.pop()["exception"], ZeroDivisionError)
