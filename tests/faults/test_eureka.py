from tests.faults.outages import Outages


class TestEureka(Outages):
    scheme = "eureka"
    crash_seconds = None  # a minute: tests/backends has it with a shorter lease
    app_settings = {"DISCOVERY_DRAIN": 6}  # this server has no response cache; interop/ has the defaults
