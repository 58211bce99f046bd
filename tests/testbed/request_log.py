"""A proxy on loopback that notes each request on its way to an S3 server."""

import re
import socket
import threading
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

_REQUEST = re.compile(rb"(GET|HEAD|PUT|POST|DELETE) (/\S*) HTTP/1\.1\r\n")


@contextmanager
def request_log(url):
    """Yield the proxy's `url`, and its `requests`, each as "METHOD path"."""
    requests, server = [], urlsplit(url)

    def pump(source, sink, is_request):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while block := source.recv(2**16):
                if is_request and (found := _REQUEST.match(block)):
                    requests.append(f"{found[1].decode()} {unquote(found[2].decode())}")
                sink.sendall(block)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def relay(client):
        with client, socket.create_connection((server.hostname, server.port)) as upstream:
            threading.Thread(target=pump, args=[upstream, client, False], daemon=True).start()
            pump(client, upstream, True)

    def serve():
        with suppress(OSError):
            while True:
                threading.Thread(target=relay, args=[listener.accept()[0]], daemon=True).start()

    with socket.create_server(("127.0.0.1", 0), backlog=256) as listener:
        threading.Thread(target=serve, daemon=True).start()
        port = listener.getsockname()[1]
        yield SimpleNamespace(url=f"http://127.0.0.1:{port}", requests=requests)
        listener.shutdown(socket.SHUT_RDWR)
