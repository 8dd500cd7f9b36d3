"""The native registry server."""
