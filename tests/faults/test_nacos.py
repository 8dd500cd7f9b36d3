from tests.faults.outages import Outages


class TestNacos(Outages):
    scheme = "nacos"
