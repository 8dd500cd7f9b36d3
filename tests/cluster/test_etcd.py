"""The etcd client and the replica on top of it, against a real etcd."""

import asyncio
import contextlib
import uuid

import pytest
import trustme

from discovery.errors import AuthError, ConfigurationError
from discovery.server.cluster import etcd as client
from discovery.server.cluster.etcd import EtcdError, delete, delete_if_leased, put, unchanged
from discovery.server.cluster.options import EtcdOptions, advertised_address
from discovery.server.cluster.replica import Replica
from tests.support import await_until, free_port
from tests.support.etcd import Etcd


@pytest.fixture(scope="module")
def server():
    with Etcd() as server:
        yield server


class Copy:
    """A replica of one section, kept in a dict."""

    def __init__(self, url):
        options = EtcdOptions.parse(url)
        self.etcd = client.Etcd(options)
        self.replica = Replica(self.etcd, options.prefix)
        self.prefix = self.replica.section("things", self._apply)
        self.things, self.changes = {}, []

    def _apply(self, changes):
        self.changes += changes
        for change in changes:
            if change.value is None:
                del self.things[change.key]
            else:
                self.things[change.key] = change.value

    @contextlib.asynccontextmanager
    async def connected(self, follow=True):
        task = None
        try:
            await self.etcd.connect()
            await self.replica.load()
            task = follow and asyncio.create_task(self.replica.follow())
            yield self
        finally:
            if task:
                task.cancel()
                await asyncio.wait([task])
            await self.etcd.close()


@pytest.fixture
def url(server):
    return f"{server.url}/{uuid.uuid4().hex}"


@pytest.fixture
async def copy(url):
    async with Copy(url).connected() as copy:
        yield copy


async def test_a_write_is_in_memory_when_it_returns(copy):
    await copy.replica.write([put(copy.prefix + b"a", b"1")])
    assert copy.things == {b"a": b"1"}
    await copy.replica.write([delete(copy.prefix + b"a")])
    assert copy.things == {}
    assert await copy.replica.write([delete(copy.prefix + b"a")])


async def test_writes_and_lists_past_etcds_limits_are_split(copy, url):
    things = {b"%d" % n: b"x" for n in range(client.PAGE + 10)} | {
        b"big%d" % n: bytes(900_000) for n in range(6)
    }
    await copy.replica.write(put(copy.prefix + key, value) for key, value in things.items())
    async with Copy(url).connected() as late:
        assert late.things == copy.things == things
        await late.replica.verify()


async def test_conditions(copy):
    key = copy.prefix + b"a"
    assert await copy.replica.write([put(key, b"1")], [unchanged(key, 0)])
    assert not await copy.replica.write([put(key, b"2")], [unchanged(key, 0)])
    assert not await copy.replica.write([put(key, b"2")], [unchanged(key, copy.replica.revision - 1)])
    absent = [unchanged(copy.prefix + b"%d" % n, 0) for n in range(300)]
    assert not await copy.replica.write([put(key, b"2")], [unchanged(key, 0), *absent])
    assert await copy.replica.write([put(key, b"3")], [unchanged(key, copy.replica.revision), *absent])
    assert copy.things == {b"a": b"3"}


async def test_only_the_lease_that_holds_a_key_deletes_it(copy):
    keys = [copy.prefix + b"%d" % n for n in range(300)]
    for _ in range(2):
        await copy.etcd.grant(7, 60)
    await copy.etcd.renew(7)
    assert await copy.etcd.silence(7) < 30
    await copy.replica.write(put(key, b"", 7) for key in keys)
    await copy.replica.write(delete_if_leased(key, 8) for key in keys)
    assert len(copy.things) == 300
    await copy.replica.write(delete_if_leased(key, 7) for key in keys)
    assert not copy.things
    for _ in range(2):
        await copy.etcd.revoke(7)
    with pytest.raises(EtcdError, match="expired"):
        await copy.etcd.renew(7)


async def test_a_compacted_watch_fails_and_loading_again_reports_only_the_difference(copy, url):
    await copy.replica.write(put(copy.prefix + key, b"1") for key in (b"same", b"changed", b"gone"))
    async with Copy(url).connected(follow=False) as behind:
        await copy.replica.write([put(copy.prefix + b"changed", b"2")])
        await copy.replica.write([delete(copy.prefix + b"gone")])
        for _ in range(2):
            await copy.etcd.compact(copy.replica.revision)
        with pytest.raises(EtcdError, match="compacted"):
            await behind.replica.follow()
        behind.changes.clear()
        await behind.replica.load()
        assert behind.changes == [(b"changed", b"2", 0, copy.replica.revision - 1), (b"gone", None, 0, 0)]


async def test_verifying_finds_a_missed_change(copy, url):
    async with Copy(url).connected(follow=False) as deaf:
        await copy.replica.write([put(copy.prefix + b"a", b"1")])
        deaf.replica.revision = copy.replica.revision
        following = asyncio.create_task(deaf.replica.follow())
        with pytest.raises(EtcdError, match="differs"):
            await deaf.replica.verify()
        following.cancel()
        await asyncio.wait([following])


async def test_prefixes_are_apart(copy, url):
    async with Copy(url + "x").connected() as other:
        await other.replica.write([put(other.prefix + b"a", b"1")])
    await copy.replica.write([put(copy.prefix + b"b", b"1")])
    assert copy.things == {b"b": b"1"}


async def test_connecting_again_tries_the_next_endpoint(server):
    etcd = client.Etcd(EtcdOptions.parse(f"http://127.0.0.1:{free_port()},{server.url}"))
    reached = []
    for _ in range(2):
        with contextlib.suppress(EtcdError):
            await etcd.connect()
            reached.append(etcd.endpoint)
    await etcd.close()
    assert reached == [server.address]


async def test_a_proxy_in_the_environment_is_ignored(url, monkeypatch):
    for name in ("http_proxy", "all_proxy"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("no_proxy", "nothing")
    async with Copy(url).connected() as copy:
        assert await copy.replica.write([put(copy.prefix + b"a", b"1")])


async def test_tls_client_certificates_and_a_password_whose_token_is_renewed(tmp_path):
    authority = trustme.CA()
    ca, own, mine = files = [tmp_path / name for name in ("ca.pem", "server.pem", "client.pem")]
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(own)
    authority.issue_cert("node").private_key_and_cert_chain_pem.write_to_path(mine)
    with Etcd("--bcrypt-cost=4", tls=files) as server:
        for command in (
            "user add root:root",
            "user grant-role root root",
            "user add node:p@ss/word",
            "role add registry",
            "role grant-permission registry --prefix readwrite /discovery/",
            "user grant-role node registry",
            "auth enable",
        ):
            server.ctl(*command.split())
        tail = f"{server.address}?ca_file={ca}&cert_file={mine}"

        async with Copy(f"https://node:p%40ss%2Fword@{tail}").connected() as copy:
            await copy.replica.write([put(copy.prefix + b"a", b"1")])
            # Setting a password, even the same one, ends the user's tokens.
            server.ctl(
                "--user=root:root", "user", "passwd", "node", "--interactive=false", input="p@ss/word\n"
            )
            await copy.replica.write([put(copy.prefix + b"a", b"2"), delete_if_leased(copy.prefix + b"b", 1)])
            await await_until(lambda: copy.things == {b"a": b"2"})

        for wrong, error in (
            (f"https://node:secret-guess@{tail}", AuthError),
            (f"https://{tail}", AuthError),
            (f"https://node:p%40ss%2Fword@{tail.replace('?', '/elsewhere?')}", AuthError),
            (f"https://{server.address}?ca_file={ca}", EtcdError),
            (f"https://{server.address}?cert_file={mine}", EtcdError),
        ):
            with pytest.raises(error) as caught:
                async with Copy(wrong).connected():
                    pass
            assert "secret-guess" not in str(caught.value)


@pytest.mark.parametrize(
    "text",
    ["http://a:1/team,http://b", "http://a:1, http://b:2379/team/", "http://a:1,b/team", "a:1,b:2379/team"],
)
def test_ways_to_list_endpoints(text):
    options = EtcdOptions.parse(text)
    assert (options.endpoints, options.prefix) == (["a:1", "b:2379"], b"/team/v1/")


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "must be like"),
        ("zookeeper://u:hidden@a", "must be like"),
        ("http://u:hidden@a:99999", "port"),
        ("http://a/x,http://b/y", "differ in their path"),
        ("http://u:hidden@a,http://u:hidden2@b", "differ in their password"),
        ("http://a,https://b", "all http or all https"),
        ("https://a?ca_file=/no/such.pem", "no/such.pem"),
        ("http://u:hidden@a?histroy=1", "unknown option 'histroy'"),
        ("http://a?history=-1", "history"),
    ],
)
def test_a_bad_url_is_explained_without_its_password(text, problem):
    with pytest.raises(ConfigurationError, match=problem) as caught:
        EtcdOptions.parse(text)
    assert "hidden" not in str(caught.value)


def test_the_advertised_address():
    assert advertised_address(None, "::1", 7750) == "[::1]:7750"
    assert advertised_address("node-1", "0.0.0.0", 7750) == "node-1:7750"
    assert advertised_address("node-1:80", "0.0.0.0", 7750) == "node-1:80"
    for bad in ("a:b", "a,b", "http://a"):
        with pytest.raises(ConfigurationError, match="--advertise"):
            advertised_address(bad, "0.0.0.0", 7750)
