from tests.support.registries import zookeeper


class Server(zookeeper.Server):
    scheme = "dubbo"
