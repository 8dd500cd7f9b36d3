from tests.faults.outages import Outages


class TestZookeeper(Outages):
    scheme = "zookeeper"
