"""The Nacos door: unmodified Nacos clients use this server in place of Nacos."""

from .door import NacosDoor

__all__ = ["NacosDoor"]
