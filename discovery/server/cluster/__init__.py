"""Several servers that act as one registry, through etcd."""

from .node import Cluster

__all__ = ["Cluster"]
