"""`dubbo://`: Apache Dubbo's layout on ZooKeeper."""

from .backend import DubboBackend
from .records import DubboRegistration

__all__ = ["DubboBackend", "DubboRegistration"]
