"""How calls to etcd fare on connections that break, stall or lead elsewhere."""

import asyncio
import contextlib
import shutil
import struct
import subprocess
import uuid
from socket import SO_LINGER, SOL_SOCKET

import pytest
import trustme

from discovery.server.cluster import etcd as client
from discovery.server.cluster.etcd import EtcdError, put
from discovery.server.cluster.options import EtcdOptions
from tests.support import await_until
from tests.support.etcd import Etcd


@pytest.fixture(scope="module")
def server():
    with Etcd() as server:
        yield server


@pytest.fixture
def key():
    return uuid.uuid4().hex.encode()


@contextlib.asynccontextmanager
async def connected(url):
    etcd = client.Etcd(EtcdOptions.parse(url))
    try:
        await etcd.connect()
        yield etcd
    finally:
        await etcd.close()


class Relay:
    """Stands before etcd, and can lose what it answers."""

    def __init__(self, port):
        self.port, self.connections, self.deaf = port, [], False

    async def serve(self, reader, writer):
        from_etcd, to_etcd = await asyncio.open_connection("127.0.0.1", self.port)
        self.connections.append(writer)
        await asyncio.gather(self._copy(reader, to_etcd, False), self._copy(from_etcd, writer, True))

    async def _copy(self, reader, writer, answers):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(65536):
                if not (answers and self.deaf):
                    writer.write(data)


@pytest.fixture
async def relay(server):
    relay = Relay(server.port)
    async with await asyncio.start_server(relay.serve, "127.0.0.1", 0) as listener:
        relay.url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        yield relay


@pytest.mark.parametrize("reset", [False, True])
async def test_a_write_whose_connection_dies_is_not_sent_twice(server, relay, key, reset):
    async with connected(relay.url) as etcd, connected(server.url) as witness:
        relay.deaf = True
        writing = asyncio.create_task(etcd.commit([put(key, b"1")]))
        while not (revision := await witness.revision_of(key)):
            assert not writing.done()
        relay.deaf = False
        (connection,) = relay.connections
        connection.get_extra_info("socket").setsockopt(SOL_SOCKET, SO_LINGER, struct.pack("ii", reset, 0))
        connection.close()
        with pytest.raises(EtcdError, match="connection was lost"):
            await writing
        assert await witness.revision_of(key) == revision


async def test_a_call_that_gets_no_answer_ends_at_its_timeout_or_when_the_client_closes(relay, key):
    async with connected(relay.url) as etcd:
        relay.deaf = True
        watching = asyncio.create_task(etcd.watch(key, 0, print))
        with pytest.raises(EtcdError, match="timed out"):
            await etcd.renew(1, timeout=0.05)
    with pytest.raises(EtcdError, match="closed"):
        await watching
    with pytest.raises(EtcdError, match="not connected"):
        await etcd.revision_of(key)


async def test_calls_and_a_watch_share_a_connection_and_outlive_a_cancelled_call(relay, key):
    async with connected(relay.url) as etcd:
        seen, start = [], await etcd.commit([put(key, b"")])
        watching = asyncio.create_task(etcd.watch(key, start + 1, seen.extend))
        cancelled = asyncio.create_task(etcd.watch(key + b"x", 0, print))
        await etcd.revision_of(key)
        cancelled.cancel()
        values = [bytes([number]) * 20_000 for number in range(50)]
        await asyncio.gather(*(etcd.commit([put(key + value[:1], value)]) for value in values))
        await await_until(lambda: len(seen) == len(values))
        assert (sorted(event.item.value for event in seen), len(relay.connections)) == (values, 1)
        watching.cancel()
        await asyncio.wait([watching, cancelled])


async def test_what_a_watcher_raises_ends_its_watch(server, key):
    async with connected(server.url) as etcd:
        with pytest.raises(ZeroDivisionError):
            await etcd.watch(key, await etcd.commit([put(key, b"")]), lambda events: 1 / 0)


async def test_another_kind_of_server_is_an_error():
    def answer(reader, writer):
        writer.write(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as listener:
        address = f"127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        with pytest.raises(EtcdError, match=address):
            async with connected(f"http://{address}"):
                pass


async def test_the_systems_authorities_are_trusted_only_when_no_ca_file_is_given(tmp_path, monkeypatch):
    authority = trustme.CA()
    ca, own, mine, other = (tmp_path / name for name in ("ca.pem", "server.pem", "client.pem", "other.pem"))
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(own)
    authority.issue_cert("node").private_key_and_cert_chain_pem.write_to_path(mine)
    trustme.CA().cert_pem.write_to_path(other)
    (folder := tmp_path / "system").mkdir()
    shutil.copy(ca, folder)
    subprocess.run(["openssl", "rehash", folder], check=True)
    monkeypatch.setenv("SSL_CERT_DIR", str(folder))
    with Etcd(tls=(ca, own, mine)) as server:
        async with connected(f"{server.url}?cert_file={mine}") as etcd:
            assert await etcd.revision_of(b"absent") == 0
        for wrong in (
            f"{server.url}?cert_file={mine}&ca_file={other}",
            f"https://localhost:{server.port}?cert_file={mine}&ca_file={ca}",
        ):
            with pytest.raises(EtcdError, match="certificate"):
                async with connected(wrong):
                    pass
