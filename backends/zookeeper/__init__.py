"""`zookeeper://`: Apache ZooKeeper, side by side with Spring Cloud."""

from .backend import ZookeeperBackend
from .curator import ZookeeperRegistration

__all__ = ["ZookeeperBackend", "ZookeeperRegistration"]
