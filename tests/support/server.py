"""`gputrail serve` on a free port of 127.0.0.1, over a workspace."""

import http.client
import json
import re
from dataclasses import dataclass
from urllib.parse import urlencode, urlsplit

from tests.support.workspace import GPUTRAIL


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def text(self):
        return self.body.decode()

    def json(self):
        return json.loads(self.body)


class Server:
    def __init__(self, workspace, *flags, under=(), **variables):
        command = ["serve", "--port", "0", "--commit-seconds", "0.2", *map(str, flags)]
        variables = {"XDG_DATA_HOME": str(workspace.folder / "data")} | variables  # for its token
        if under:
            self.process = workspace.start([*under, *GPUTRAIL, *command], **variables)
        else:
            self.process = workspace.start_cli(*command, **variables)
        self.said = ""
        while not (found := re.search(r"http://\S+:(\d+)", self.said)):
            line = self.process.stderr.readline()
            assert line, self.said
            self.said += line
        self.port = int(found[1])
        self.url = f"http://127.0.0.1:{self.port}"

    @property
    def link(self):
        """The one that it printed for other users."""
        return re.search(r"http://\S+@\S+", self.said)[0]

    @property
    def token(self):
        return urlsplit(self.link).password

    def request(self, method, path, body=None, headers=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        try:
            connection.request(method, path, body, headers or {})
            reply = connection.getresponse()
            return Reply(reply.status, reply.headers, reply.read())
        finally:
            connection.close()

    def get(self, path, headers=None, **parameters):
        query = urlencode(parameters, doseq=True)
        return self.request("GET", f"{path}?{query}" if query else path, None, headers)

    def sql(self, query, headers=None, **more):
        body = json.dumps({"query": query, **more})
        headers = {"Content-Type": "application/json"} | (headers or {})
        return self.request("POST", "/api/sql", body, headers)

    def stop(self):
        """As Ctrl-C does. Returns all that it said."""
        self.process.terminate()
        self.said += self.process.stderr.read()
        assert self.process.wait(60) == 0, self.said
        assert "Traceback" not in self.said
        return self.said
