import pytest

from discovery import ConfigurationError, Discovery, ServiceInstance
from discovery.testing.contract import ReadOnlyContract


class TestStatic(ReadOnlyContract):
    @pytest.fixture
    def url(self):
        return "static://?orders=127.0.0.1:8001,[::1]:8002"

    @pytest.fixture
    def listed(self):
        return [
            ServiceInstance(service_id="orders", host="127.0.0.1", port=8001),
            ServiceInstance(service_id="orders", host="::1", port=8002),
        ]


def test_the_list_comes_from_the_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "discovery.toml").write_text(
        'url = "static://"\n[static]\n'
        'orders = ["https://a.example", {host = "b.example", port = 81, weight = 3, metadata = {v = 2}}]\n'
    )
    with Discovery() as discovery:
        first, second = discovery.client.get_instances("orders")
        assert discovery.client.get_services() == ["orders"]
    assert (first.uri, first.secure) == ("https://a.example:443", True)
    assert (second.uri, second.weight, second.metadata) == ("http://b.example:81", 3.0, {"v": "2"})


@pytest.mark.parametrize("entry", ["h:0", "h:http", "http://h/api", {"host": "h"}, {"host": "h", "prot": 1}])
def test_a_bad_entry_names_its_service(entry):
    with pytest.raises(ConfigurationError, match="'orders'"):
        Discovery("static://", static={"orders": [entry]})
