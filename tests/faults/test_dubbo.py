from tests.faults.outages import Outages


class TestDubbo(Outages):
    scheme = "dubbo"
