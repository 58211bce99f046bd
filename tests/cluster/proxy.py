"""A proxy on loopback before the real API server, which can break the streams that pass it."""

import asyncio
import json
import ssl
import threading
from collections import namedtuple
from contextlib import contextmanager, suppress

import aiohttp
from aiohttp import web

from dev.stack import free_port

EXPIRED = {"type": "ERROR", "object": {"kind": "Status", "reason": "Expired", "code": 410}}
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
Stream = namedtuple("Stream", "kind request response")


class Proxy:
    def __init__(self, namespace, posing_as=None):
        """With `posing_as` it looks like another cluster, which has a namespace of that name."""
        self._renaming = f"/{posing_as or namespace.name}/", f"/{namespace.name}/"
        self._server = namespace.cluster["server"]
        self._tls = ssl.create_default_context(cadata=namespace.authority)
        self._port = free_port()
        self._streams = {}
        self._is_down = False
        # How many more requests are denied, as by an API server that has not loaded its roles yet.
        self.denials = 0
        self.url = f"http://127.0.0.1:{self._port}"
        self.requests = []
        self.silent_logs = False
        # Kueue's webhook gives this label to a new Job that names no queue.
        self.default_queue = None

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._run(self._start())
        return self

    def __exit__(self, *_):
        self._run(self._runner.cleanup())
        self._loop.call_soon_threadsafe(self._loop.stop)

    def open_streams(self, kind):
        return [stream for stream in list(self._streams.values()) if stream.kind == kind]

    def cut_logs(self):
        for stream in self.open_streams("log"):
            self._loop.call_soon_threadsafe(stream.request.protocol.force_close)

    def expire_watches(self):
        for stream in self.open_streams("watch"):
            self._run(stream.response.write(json.dumps(EXPIRED).encode() + b"\n"))

    @contextmanager
    def outage(self):
        """End the watches, and answer every request with 503."""
        self._is_down = True
        try:
            for stream in self.open_streams("watch"):
                self._loop.call_soon_threadsafe(stream.request.protocol.force_close)
            yield
        finally:
            self._is_down = False

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _start(self):
        server = web.Server(self._forward, handler_cancellation=True, access_log=None)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self._port).start()

    async def _forward(self, request):
        kind = (
            "log" if request.path.endswith("/log") else "watch" if "watch" in request.query else ""
        )
        self.requests.append((request.method, request.path, kind))
        if self._is_down:
            return web.Response(status=503)
        if self.denials:
            self.denials -= 1
            message = f'forbidden: User "airflow" cannot get path "{request.path}"'
            return web.json_response({"kind": "Status", "message": message}, status=403)
        kind_of_body = request.headers.get("Content-Type", "application/json")
        headers = {"Authorization": request.headers["Authorization"], "Content-Type": kind_of_body}
        body = await request.read()
        if self.default_queue and request.method == "POST" and request.path.endswith("/jobs"):
            job = json.loads(body)
            job["metadata"]["labels"].setdefault(QUEUE_LABEL, self.default_queue)
            body = json.dumps(job).encode()
        options = {"headers": headers, "data": body or None, "ssl": self._tls}
        url = self._server + request.raw_path.replace(*self._renaming)
        response = web.StreamResponse(status=502)
        with suppress(aiohttp.ClientError, ConnectionError):
            async with (
                aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session,
                session.request(request.method, url, **options) as real,
            ):
                response.set_status(real.status)
                response.content_type = real.content_type
                await response.prepare(request)
                self._streams[id(request)] = Stream(kind, request, response)
                try:
                    if kind == "log" and self.silent_logs:
                        await asyncio.Event().wait()
                    async for data in real.content.iter_any():
                        await response.write(data)
                finally:
                    del self._streams[id(request)]
        return response
