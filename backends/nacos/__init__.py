"""`nacos://`: Nacos 2 and 3, over gRPC."""

from .backend import NacosBackend
from .config import ConfigEntry, NacosConfig
from .registration import NacosRegistration

__all__ = ["ConfigEntry", "NacosBackend", "NacosConfig", "NacosRegistration"]
