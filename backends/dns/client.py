"""Asks name servers. dnspython's own resolver cannot be interrupted, so this gives it the sockets."""

import socket
import time
from collections.abc import Sequence

import dns.exception
import dns.flags
import dns.message
import dns.name
import dns.query
import dns.rcode
from dns.rdatatype import RdataType

from discovery.errors import ClosedError, RegistryUnavailableError
from discovery.model import join_address

from .._sockets import Sockets

_UDP_PAYLOAD = 1232


class _Socket(socket.socket):
    owner: Sockets

    def recvfrom(self, *args: int) -> tuple[bytes, object]:
        if self.owner.closed:  # a UDP socket that was shut down wakes its reader, but reports no end
            raise ConnectionAbortedError
        return super().recvfrom(*args)


class NameServers:
    def __init__(self, addresses: Sequence[tuple[str, int]]) -> None:
        self._addresses = list(addresses)
        self.sockets = Sockets()

    def ask(self, name: dns.name.Name, kind: RdataType, deadline: float) -> dns.message.QueryMessage:
        """An answer, which may be "no such name". A server that fails or refuses is no answer."""
        query = dns.message.make_query(name, kind, use_edns=0, payload=_UDP_PAYLOAD)
        attempts, problems = self._addresses * 2, {}  # twice, since a datagram may be lost
        for tried, address in enumerate(attempts):
            seconds = (deadline - time.monotonic()) / (len(attempts) - tried)
            try:
                response = self._exchange(query, address, time.time() + seconds)
                if response.rcode() in (dns.rcode.NOERROR, dns.rcode.NXDOMAIN):
                    assert isinstance(response, dns.message.QueryMessage)
                    response.resolve_chaining()
                    self._addresses = list(dict.fromkeys([address, *self._addresses]))
                    return response
                problems[address] = f"it answered {dns.rcode.to_text(response.rcode())}"
            except dns.exception.Timeout:
                problems[address] = "it did not answer in time"
            except (OSError, EOFError, UnicodeError, dns.exception.DNSException) as error:
                problems[address] = getattr(error, "strerror", None) or str(error)
            if self.sockets.closed:
                raise ClosedError("the link to DNS is closed")
        causes = "; ".join(f"{join_address(*address)}: {problem}" for address, problem in problems.items())
        raise RegistryUnavailableError(f"cannot look up {name} {kind.name} in DNS: {causes}")

    def _exchange(
        self, query: dns.message.Message, address: tuple[str, int], expiry: float
    ) -> dns.message.Message:
        with self._connect(address, socket.SOCK_DGRAM, expiry) as sock:
            dns.query.send_udp(sock, query, None, expiry)
            received = dns.query.receive_udp(sock, None, expiry, query=query, ignore_errors=True)
        response: dns.message.Message = received[0]
        # Consul cuts a list to fit a datagram and does not say so, so a well-filled one is not trusted.
        if not response.flags & dns.flags.TC and len(response.to_wire(max_size=65535)) < _UDP_PAYLOAD / 2:
            return response
        try:
            with self._connect(address, socket.SOCK_STREAM, expiry) as sock:
                return dns.query.tcp(query, address[0], expiry - time.time(), sock=sock)
        except ConnectionRefusedError:
            if response.flags & dns.flags.TC:
                raise
            return response

    def _connect(self, address: tuple[str, int], kind: socket.SocketKind, expiry: float) -> socket.socket:
        family, _, _, _, target = socket.getaddrinfo(*address, type=kind)[0]
        sock = _Socket(family, kind)
        sock.owner = self.sockets
        try:
            self.sockets.add(sock)
            sock.settimeout(max(0.001, expiry - time.time()))
            sock.connect(target)
            sock.setblocking(False)
        except OSError:
            sock.close()
            raise
        return sock
