"""A scripted client of the Debug Adapter Protocol, which does what an editor does."""

import itertools
import json
import socket


class Debugger:
    """Attaches with a launch.json configuration, and sets breakpoints as {file: line}."""

    def __init__(self, configuration, breakpoints):
        address = configuration["connect"]
        self._socket = socket.create_connection((address["host"], address["port"]), timeout=120)
        self._file = self._socket.makefile("rb")
        self._numbers, self._unread = itertools.count(1), []
        self.request("initialize", adapterID="debugpy", pathFormat="path", linesStartAt1=True)
        self._send("attach", configuration)  # It is answered after configurationDone.
        self._next(event="initialized")
        for file, line in breakpoints.items():
            source = {"path": str(file)}
            answer = self.request("setBreakpoints", source=source, breakpoints=[{"line": line}])
            assert answer["breakpoints"][0]["verified"], answer
        self.request("configurationDone")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._file.close()
        self._socket.close()

    def read_at_breakpoint(self, name):
        """Wait for a stop, and go on from it. Return its file and line, and a variable's value."""
        thread = self._next(event="stopped")["body"]["threadId"]
        frame = self.request("stackTrace", threadId=thread)["stackFrames"][0]
        scope = self.request("scopes", frameId=frame["id"])["scopes"][0]
        variables = self.request("variables", variablesReference=scope["variablesReference"])
        [value] = [each["value"] for each in variables["variables"] if each["name"] == name]
        self._send("continue", {"threadId": thread})
        return frame["source"]["path"], frame["line"], value

    def request(self, command, **arguments):
        response = self._next(request_seq=self._send(command, arguments))
        assert response["success"], response
        return response.get("body")

    def _send(self, command, arguments):
        number = next(self._numbers)
        message = {"seq": number, "type": "request", "command": command, "arguments": arguments}
        data = json.dumps(message).encode()
        self._socket.sendall(b"Content-Length: %d\r\n\r\n%s" % (len(data), data))
        return number

    def _next(self, **fields):
        while not (found := [each for each in self._unread if fields.items() <= each.items()]):
            length = int(self._file.readline().split()[1])
            self._file.readline()
            self._unread.append(json.loads(self._file.read(length)))
        self._unread.remove(found[0])
        return found[0]
