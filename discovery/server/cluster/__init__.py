"""Several servers that act as one registry, through etcd."""
