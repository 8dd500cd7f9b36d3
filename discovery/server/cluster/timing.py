"""The cluster's intervals, in seconds. They depend on each other and on the clients', so they are fixed."""

HEARTBEAT = 1.0
"""Between a node's renewals of its lease."""
STALE_AFTER = 3.0
"""A node that has not heard from etcd for this long says that its answers are stale."""
LEASE = 15
"""A silent node's keys stay in etcd this long. Its clients notice that it is frozen within 10 s."""
GRACE = 10.0
"""The other nodes then keep its instances for this much longer, since the fault may have been etcd's."""
SETTLE = 3.0
"""After a node or etcd has come back, the time that clients and other nodes get to claim their instances."""
NACOS_GRACE = 35.0
"""Nacos' official Python client reconnects at once, but registers again only on a timer of 30 s."""
OFFER = 1.0
"""An instance that another node may also hold is offered to it for this long before it is deleted."""
VERIFY = 60.0
"""Between a node's comparisons of its memory with etcd, on average."""
