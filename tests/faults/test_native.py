from tests.faults.outages import Outages


class TestNative(Outages):
    scheme = "native"
