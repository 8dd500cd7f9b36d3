"""Hooks for web frameworks, and HTTP clients that call services by name."""
