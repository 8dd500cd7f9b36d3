"""Lets `close` end calls that wait on the network, and a forked child drop what it inherited."""

import contextlib
import os
import socket
import threading
import weakref


class Sockets:
    """The sockets of one link. Shutting one down is what wakes the thread that waits on it."""

    def __init__(self) -> None:
        self.closed = False
        self._lock = threading.Lock()
        self._sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
        self._branches: weakref.WeakSet[Sockets] = weakref.WeakSet()

    def branch(self) -> "Sockets":
        branch = Sockets()
        with self._lock:
            branch.closed = self.closed
            self._branches.add(branch)
        return branch

    def add(self, sock: socket.socket) -> None:
        with self._lock:
            if self.closed:
                sock.close()
                raise ConnectionAbortedError
            self._sockets.add(sock)

    def shut(self) -> None:
        with self._lock:
            self.closed = True
            branches = list(self._branches)
        for branch in branches:
            branch.shut()
        for sock in list(self._sockets):
            with contextlib.suppress(OSError):
                socket.socket.shutdown(sock, socket.SHUT_RDWR)  # beneath TLS, which another thread is using

    def abandon(self) -> None:
        self.closed, self._lock = True, threading.Lock()
        for branch in list(self._branches):
            branch.abandon()
        for sock in list(self._sockets):
            with contextlib.suppress(OSError):
                os.close(sock.detach())  # `close` would wait for a reader that is not in this process
