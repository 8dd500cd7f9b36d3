"""The keeper process. It stays in the server's process group, and ends when the server has."""

import logging
import os
import signal
import socket
import sys

from discovery.lifecycle.keeper.core import Keeper


def main() -> None:
    # What is sent to the whole group is meant for the server.
    for name in ("TERM", "INT", "HUP", "QUIT", "USR1", "USR2", "TTIN", "TTOU"):
        signal.signal(getattr(signal, f"SIG{name}"), signal.SIG_IGN)
    if os.fork():
        os._exit(0)  # the worker is left with no child to wait for
    logging.basicConfig(format="%(asctime)s discovery keeper: %(message)s")
    keeper = Keeper(socket.socket(fileno=int(sys.argv[1])))
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: setattr(keeper, "group_signalled", True))
    keeper.wait_for_the_end()
    keeper.close()


main()
