"""Outside servers that a test starts on 127.0.0.1."""

import http.client
import json
from urllib.parse import urlencode

from tests.support.workspace import wait_until


def call(port, path, body=None, **parameters):
    """The status and the JSON of a reply. With a body, it is a POST."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    try:
        target = f"{path}?{urlencode(parameters)}" if parameters else path
        content = None if body is None else json.dumps(body)
        method = "GET" if body is None else "POST"
        connection.request(method, target, content, {"Content-Type": "application/json"})
        reply = connection.getresponse()
        text = reply.read()
        return reply.status, json.loads(text) if text.startswith(b"{") else text
    finally:
        connection.close()


def start(workspace, command, port, ready):
    """Returns when the path `ready` answers 200. The workspace ends it."""
    log = workspace.folder / f"peer-{port}.log"
    process = workspace.start(["sh", "-c", 'exec "$@" >"$0" 2>&1', log, *command])

    def answers():
        assert process.poll() is None, log.read_text()
        try:
            return call(port, ready)[0] == 200
        except ConnectionError:
            return False

    wait_until(answers)
