"""Several registries as one, which is how a fleet moves from one to another."""

from discovery.composite.backend import CompositeBackend

__all__ = ["CompositeBackend"]
