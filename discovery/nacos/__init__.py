"""Nacos' wire protocol, which the `nacos://` backend and the server's Nacos door share. No I/O."""
