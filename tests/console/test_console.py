"""The console in a real Chromium, against a real server and real traffic."""

import contextlib
import http.server
import re
import threading
from collections import Counter

import pytest
import requests
from playwright.sync_api import expect, sync_playwright

from discovery import Discovery, Registration
from discovery.integrations.requests import LoadBalancedSession
from tests.support import free_port, require, wait_until
from tests.support.etcd import Etcd
from tests.support.registries import real_registry
from tests.support.registries.native import Server

# Chromium would otherwise call its maker's hosts.
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
ME = Registration(service_id="orders", instance_id="a", host="127.0.0.1", port=8001)

expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def browser():
    program = require("chromium", "install Debian's chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture
def visit(browser):
    """Opens a page, and fails the test on any script error or request to another origin."""
    faults = []
    with browser.new_context() as context:

        def open_page(server, address=""):
            page = context.new_page()
            page.on("pageerror", faults.append)
            page.on(
                "request", lambda request: request.url.startswith(server.http) or faults.append(request.url)
            )
            page.goto(f"{server.http}/#/{address}")
            return page

        yield open_page
    assert faults == []


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


class Answer(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(self.server.name.encode())

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def replica(discovery, name, **fields):
    with http.server.HTTPServer(("127.0.0.1", 0), Answer) as app:
        app.name = name
        threading.Thread(target=app.serve_forever, args=[0.05]).start()
        try:
            discovery.registry.register(ME.replace(instance_id=name, port=app.server_port, **fields))
            yield
        finally:
            app.shutdown()


def test_traffic_follows_what_the_operator_does(visit):
    with (
        Server("--review") as server,
        Discovery(server.url, name="storefront") as discovery,
        LoadBalancedSession(discovery) as session,
        replica(discovery, "a"),
        replica(discovery, "b", metadata={"version": "2"}),
    ):

        def expect_traffic(**shares):
            def settled():
                counts = Counter(session.get("http://orders/").text for _ in range(40))
                return counts.keys() == shares.keys() and all(abs(counts[k] - shares[k]) <= 2 for k in shares)

            wait_until(lambda: discovery.client.get_instances("orders") and settled(), what=str(shares))

        page = visit(server, "review")
        assert not discovery.client.get_instances("orders")
        press(page, "Approve a")
        expect_traffic(a=40)
        press(page, "Approve b")
        expect_traffic(a=20, b=20)
        expect(page.get_by_text("Nothing waits for approval")).to_be_visible()

        page.get_by_role("link", name="Services").click()
        page.get_by_role("link", name="orders").click()
        page.get_by_role("button", name="Weight b").focus()
        page.keyboard.press("Enter")
        page.keyboard.type("3\n")
        expect_traffic(a=10, b=30)
        expect(page.get_by_text("3 (set)")).to_be_visible()
        expect(page.get_by_role("button", name="Weight b")).to_be_focused()

        press(page, "Drain b")
        expect_traffic(a=40)
        press(page, "Resume b")
        expect_traffic(a=10, b=30)

        press(page, "Add split")
        page.get_by_role("dialog").get_by_label("Metadata").fill("version")
        page.get_by_label("Percent").fill("0")
        press(page, "Save")
        expect(page.get_by_role("dialog")).to_contain_text("Write key=value")
        page.get_by_role("dialog").get_by_label("Metadata").fill("version=2")
        press(page, "Save")
        expect_traffic(a=40)
        press(page, "Remove split")
        press(page, "Remove")
        press(page, "Reject a")
        expect_traffic(b=40)

        press(page, "Metadata b")
        page.get_by_role("dialog").get_by_label("Metadata", exact=True).fill("zone = west\n\n")
        press(page, "Save")
        wait_until(lambda: discovery.choose("orders").metadata == {"version": "2", "zone": "west"})
        press(page, "Change strategy")
        page.get_by_role("combobox", name="Strategy").select_option("least_requests")
        press(page, "Save")
        wait_until(lambda: discovery.client.snapshot("orders").policy.strategy == "least_requests")
        press(page, "Approve all")
        press(page, "Reset a")
        press(page, "Reset")
        wait_until(lambda: len(discovery.client.get_instances("orders")) == 2)

        page.get_by_role("link", name="Graph").click()
        expect(page.locator(".edge title")).to_have_text("storefront → orders: 1 connection(s)")
        page.get_by_role("link", name="History").click()
        expect(page.get_by_role("cell", name="resume")).to_be_visible()


def test_names_and_metadata_are_text(visit):
    markup = "<img src=x onerror=alert(1)>/?#&"
    with Server() as server, Discovery(server.url, name=markup) as discovery:
        discovery.registry.register(
            ME.replace(service_id="a/b:1", instance_id=markup, metadata={markup: markup})
        )
        discovery.client.get_instances("a/b:1")
        page = visit(server)
        page.get_by_role("link", name="a/b:1").click()
        expect(page.locator(".chip")).to_have_text(f"{markup}={markup}")
        press(page, f"Drain {markup}")
        expect(page.get_by_text("drained", exact=True)).to_be_visible()
        expect(page.locator("main img")).to_have_count(0)


def test_editing_metadata_keeps_the_lines_that_were_not_touched(visit):
    awkward = {"note": " two\nlines=2 ", "a=b": "c"}
    with Server() as server, Discovery(server.url) as discovery:
        discovery.registry.register(ME.replace(instance_id="a"))
        path = f"{server.http}/v1/services/orders/instances/a/metadata"
        requests.put(path, json={"metadata": awkward}, proxies={"http": ""}).raise_for_status()
        page = visit(server, "service?name=orders")
        press(page, "Metadata a")
        field = page.get_by_role("dialog").get_by_role("textbox")
        field.fill(field.input_value() + "\nzone=west")
        press(page, "Save")
        wait_until(lambda: discovery.choose("orders").metadata == awkward | {"zone": "west"}, 5)


def test_a_token_is_asked_for_and_a_reader_gets_no_buttons(visit):
    admin = "a-long-enough-admin-token"
    with (
        Server(env={"DISCOVERY_SERVER_ADMIN_TOKEN": admin}) as server,
        Discovery(server.url, token=admin) as sdk,
    ):
        sdk.registry.register(ME)
        grant, login = {"name": "viewer", "role": "read"}, {"Authorization": f"Bearer {admin}"}
        reader = requests.post(f"{server.http}/v1/tokens", json=grant, headers=login).json()["token"]
        page = visit(server, "service?name=orders")
        page.get_by_label("Token").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.locator(".problem")).to_contain_text("token")
        page.get_by_label("Token").fill(reader)
        page.keyboard.press("Enter")
        expect(page.get_by_text(ME.uri)).to_be_visible()
        expect(page.locator("main button")).to_have_count(0)


def test_a_token_that_is_limited_by_a_pattern_starts_in_a_namespace_that_it_covers(visit):
    admin = "a-long-enough-admin-token"
    with (
        Server(env={"DISCOVERY_SERVER_ADMIN_TOKEN": admin}) as server,
        Discovery(server.url, token=admin, namespace="prod-eu") as sdk,
    ):
        sdk.registry.register(ME)
        grant = {"name": "viewer", "role": "read", "namespaces": ["prod-*"]}
        login = {"Authorization": f"Bearer {admin}"}
        reader = requests.post(f"{server.http}/v1/tokens", json=grant, headers=login).json()["token"]
        page = visit(server, "service?name=orders")
        page.get_by_label("Token").fill(reader)
        page.keyboard.press("Enter")
        expect(page.get_by_text(ME.uri)).to_be_visible()


def test_a_large_fleet_is_paged_searched_and_live(visit):
    with Server() as server, Discovery(server.url) as discovery:
        fleet = [
            ME.replace(service_id=f"s{number % 500}", instance_id=f"i{number}") for number in range(50_000)
        ]
        for start in range(0, len(fleet), 5000):
            discovery.registry.register_all(fleet[start : start + 5000])
        page = visit(server, "instances")
        page.get_by_role("link", name="Next").click()
        expect(page.locator(".pager")).to_contain_text(re.compile("51.100 of 50,000"))
        expect(page.locator("tbody tr")).to_have_count(50)
        page.keyboard.type("/i49999")
        expect(page.locator("tbody tr")).to_have_count(1)
        discovery.registry.deregister(fleet[-1])
        expect(page.get_by_text("Nothing matches")).to_be_visible()
        server.kill()
        expect(page.get_by_role("status")).to_have_text("offline")
        server.start()
        expect(page.get_by_role("status")).to_have_text("live")


def test_configuration_entries_are_shown(visit):
    with Server("--nacos-port", port := free_port(also=[1000])) as server:
        entry = {"dataId": "orders.yaml", "group": "SHOP", "content": "<b>limit</b>: 10"}
        requests.post(f"http://127.0.0.1:{port}/nacos/v1/cs/configs", data=entry).raise_for_status()
        page = visit(server)
        page.get_by_role("link", name="Configuration").click()
        page.get_by_role("link", name="orders.yaml").click()
        expect(page.locator("pre")).to_have_text(entry["content"])


def test_a_cluster_shows_its_nodes(visit):
    with Etcd() as etcd, Server("--etcd", etcd.url) as first, Server("--etcd", etcd.url):
        page = visit(first)
        page.get_by_role("link", name="Nodes").click()
        expect(page.get_by_role("cell", name="serving")).to_have_count(2)


def test_a_dubbo_mirror_shows_all_four_categories(visit):
    from discovery.backends.dubbo import DubboRegistration

    categories = ("providers", "consumers", "routers", "configurators")
    with (
        real_registry("dubbo") as source,
        Server("--mirror", source.url) as server,
        Discovery(source.url) as sdk,
    ):
        for port, category in enumerate(categories, 20880):
            sdk.registry.register(
                DubboRegistration(service_id="demo.Billing", host="127.0.0.1", port=port, category=category)
            )
        page = visit(server, "service?name=demo.Billing")
        for label in ("up", *categories[1:]):
            expect(page.get_by_role("cell", name=label, exact=True)).to_be_visible()
        expect(page.get_by_role("cell", name=f"mirror of {source.url}")).to_have_count(4)
