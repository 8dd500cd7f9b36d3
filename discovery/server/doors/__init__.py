"""The front doors on the main port: the socket itself, WebSocket and REST."""
