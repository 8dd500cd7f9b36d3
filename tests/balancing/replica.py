"""An instance for tests: it echoes each request, or misbehaves as it is told. Also runs as a program."""

import contextlib
import http.server
import json
import socket
import sys
import threading
from urllib.parse import parse_qs, urlsplit


class Replica(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, port=0, host="127.0.0.1", tls=None):
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.host, self.port = host, self.server_address[1]
        self.behave = None
        """A function of the handler, which answers in place of the echo."""
        self.seen = []
        self.connections = []
        self.released = threading.Event()
        threading.Thread(target=self.serve_forever, args=(60,), daemon=True).start()

    def server_bind(self):
        http.server.socketserver.TCPServer.server_bind(self)  # without the reverse lookup

    def process_request(self, request, client_address):
        self.connections.append(request)
        super().process_request(request, client_address)

    def handle_error(self, request, client_address):
        """Callers hang up on purpose."""

    def hang_up(self):
        for connection in self.connections:
            with contextlib.suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)

    def stop(self):
        self.released.set()
        if self.socket.fileno() >= 0:
            stopping = threading.Thread(target=self.shutdown)
            stopping.start()
            socket.socket.shutdown(self.socket, socket.SHUT_RDWR)  # wakes the loop
            stopping.join()
            self.server_close()
        self.hang_up()


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        if self.path == "/read-late":
            self.server.released.wait(30)
        self.echo = {
            "port": self.server.port,
            "method": self.command,
            "path": self.path,
            "headers": {name.lower(): value for name, value in self.headers.items()},
            "body": self.read_body().decode("latin-1")[:1000],
        }
        self.server.seen.append(self.echo)
        (self.server.behave or route)(self)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = serve

    def read_body(self):
        if "Transfer-Encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def start(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def reply(self, status=200, headers=None):
        body = json.dumps(self.echo).encode()
        self.start(status, {"Content-Length": len(body), **(headers or {})})
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def route(handler):
    url = urlsplit(handler.path)
    if url.path == "/redirect":
        target = parse_qs(url.query)["to"][0].replace("HOST", handler.headers["Host"])
        handler.reply(307, {"Location": target})
    elif url.path == "/login":
        handler.reply(200, {"Set-Cookie": "session=s3cret; Path=/"})
    elif url.path == "/drip":
        handler.start(200, {"Content-Length": 10})
        handler.wfile.write(b"first")
        handler.server.released.wait(30)
        handler.wfile.write(b"later")
    elif url.path == "/events":
        handler.start(200, {"Transfer-Encoding": "chunked"})
        handler.server.released.wait(30)
        handler.wfile.write(b"5\r\nevent\r\n0\r\n\r\n")
    else:
        handler.reply()


def answer(status):
    return lambda handler: handler.reply(status)


def crash(handler):
    handler.close_connection = True


def crash_after_headers(handler):
    handler.start(200, {"Content-Length": 100})
    crash(handler)


def crash_in_body(handler):
    crash_after_headers(handler)
    handler.wfile.write(b"half")


def hang(handler):
    handler.server.released.wait(30)
    crash(handler)


if __name__ == "__main__":
    Replica(int(sys.argv[1]))
    threading.Event().wait(300)
