"""`python storage.py HOST PORT OUTAGE_FILE`: a Cloud Storage emulator with the bucket `jobs`.

It adds what gcp-storage-emulator lacks: threads, the precondition that `create` and `copy` rely on,
the metadata of a copy, and an outage for as long as a file exists. If that file holds a status,
every request gets it.
"""

import email
import json
import re
import sys
import threading
from contextlib import contextmanager, suppress
from functools import partial
from http.server import ThreadingHTTPServer
from io import BytesIO
from pathlib import Path
from urllib.parse import unquote

from gcp_storage_emulator.exceptions import NotFound
from gcp_storage_emulator.handlers.buckets import create_bucket
from gcp_storage_emulator.server import RequestHandler
from gcp_storage_emulator.storage import Storage


class Handler(RequestHandler):
    timeout = 20
    one_at_a_time = threading.Lock()

    def handle_one_request(self):
        self.raw_requestline = self.rfile.readline(65537)
        if not self.raw_requestline or not self.parse_request():
            return
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.rfile, socket, self.wfile = BytesIO(body), self.wfile, BytesIO()
        with self.one_at_a_time:
            if status := self.server.outage():
                self.send_error(int(status))
            elif "ifGenerationMatch=0" in self.path and self.exists(body):
                self.send_error(412)
            else:
                getattr(self, f"do_{self.command}")()
                self.set_metadata_of_copy(body)
        socket.write(self.wfile.getvalue())

    def set_metadata_of_copy(self, body):
        if copy := re.search("/rewriteTo/b/([^/]+)/o/([^?]+)", self.path):
            with suppress(NotFound):
                stored = self.storage.get_file_obj(copy[1], unquote(copy[2]))
                stored["metadata"] = json.loads(body or "{}").get("metadata")

    def exists(self, body):
        bucket = re.search("/b/([^/]+)", self.path)[1]
        if copy := re.search("/rewriteTo/b/([^/]+)/o/([^?]+)", self.path):
            bucket, name = copy[1], unquote(copy[2])
        elif "uploadType=resumable" in self.path:
            name = json.loads(body)["name"]
        else:
            header = f"Content-Type: {self.headers['Content-Type']}\r\n\r\n".encode()
            described = email.message_from_bytes(header + body).get_payload(0).get_payload()
            name = json.loads(described)["name"]
        try:
            return bool(self.storage.get_file_obj(bucket, name))
        except NotFound:
            return False


class MemoryStorage(Storage):
    def _write_config_to_file(self):
        """The emulator would encode every object's metadata again at each write."""


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, address, outage_file):
        storage = MemoryStorage(use_memory_fs=True)
        create_bucket("jobs", storage)
        create_bucket("my-project-kn-my-cluster-jobs", storage)
        self.outage_file = outage_file
        super().__init__(address, partial(Handler, storage))

    def verify_request(self, request, client_address):
        return self.outage() != ""

    def outage(self):
        with suppress(FileNotFoundError):
            return self.outage_file.read_text()
        return None


@contextmanager
def serving(outage_file):
    with Server(("127.0.0.1", 0), outage_file) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


if __name__ == "__main__":
    Server((sys.argv[1], int(sys.argv[2])), Path(sys.argv[3])).serve_forever()
