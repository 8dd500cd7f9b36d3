"""`native://`: the built-in registry, `discovery serve`."""

from .backend import Check, NativeBackend, NativeRegistration

__all__ = ["Check", "NativeBackend", "NativeRegistration"]
