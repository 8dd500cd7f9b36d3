"""`eureka://`: Netflix Eureka, as Spring Cloud runs it."""

from .backend import EurekaBackend

__all__ = ["EurekaBackend"]
