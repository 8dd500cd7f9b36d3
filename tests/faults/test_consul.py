from tests.faults.outages import Outages


class TestConsul(Outages):
    scheme = "consul"
