"""Who gets into a server with default settings: its own user, and those who have its token."""

import os
import re
import shutil
import socket
import stat
import struct
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from gputrail.schemas.config.settings import load_settings
from gputrail.sinks.web import peers
from gputrail.sinks.web.tokens import token_of
from tests.sinks.web.test_server import PROTOBUF, TOKEN, names, send
from tests.support import otlp
from tests.support.leaks import holding, open_to_others
from tests.support.server import Server
from tests.support.workspace import GPUTRAIL, wait_until

STRANGER = 54321
PASSED_ON = {"X-Forwarded-For": "192.0.2.1"}

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")


def curl_as_stranger(url, *flags, body=None):
    """The status of the last answer."""
    command = [shutil.which("curl"), "-qsgL", "-o", os.devnull, "-w", "%{http_code}", *flags, url]
    done = subprocess.run(command, input=body, capture_output=True, user=STRANGER, env={}, cwd="/")
    return int(done.stdout)


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def skip_without_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this host has no IPv6 on loopback")


@needs_root
def test_another_user_can_neither_read_nor_write_without_the_token(workspace):
    server = Server(workspace)
    posting = "-H", f"Content-Type: {PROTOBUF['Content-Type']}", "--data-binary", "@-"

    def statuses(name, *login):
        message = otlp.message([otlp.span(name)])
        return [
            curl_as_stranger(f"{server.url}/", *login),
            curl_as_stranger(f"{server.url}/metrics", *login),
            curl_as_stranger(f"{server.url}/api/sql", "-d", '{"query": "from spans"}', *login),
            curl_as_stranger(f"{server.url}/v1/traces", *posting, *login, body=message),
        ]

    assert statuses("refused") == [401] * 4
    assert statuses("mistyped", "-H", f"Authorization: Bearer {server.token}0") == [401] * 4
    assert statuses("invited", "-H", f"Authorization: Bearer {server.token}") == [200] * 4
    assert curl_as_stranger(f"{server.url}/healthz") == 200
    assert curl_as_stranger(server.link) == 200
    assert send(server, "own").status == 200
    wait_until(lambda: names(server) == ["invited", "own"])


def test_a_server_that_another_uid_runs_asks_us_for_the_token(workspace):
    """This needs no root: the server only believes that it is another user's."""
    as_another = workspace.script(f"""
        import runpy
        os.geteuid = lambda: {STRANGER}
        sys.argv = sys.argv[3:]
        runpy.run_module("gputrail", run_name="__main__")
    """)
    server = Server(workspace, under=[GPUTRAIL[0], as_another])
    assert (server.get("/").status, send(server, "refused").status) == (401, 401)
    assert server.get("/", bearer(server.token)).status == 200
    assert server.get("/", bearer(server.token) | {"Host": "evil.example"}).status == 403
    assert server.get("/", bearer(server.token) | {"Origin": "http://127.0.0.1:1"}).status == 403


def test_where_all_users_read_as_one_uid_nobody_is_the_owner(workspace):
    if not shutil.which("unshare") or workspace.run(["unshare", "-U", "true"], None).returncode:
        pytest.skip("cannot make a user namespace")
    server = Server(workspace, under=["unshare", "-U"])
    assert (server.get("/").status, server.get("/", bearer(server.token)).status) == (401, 200)


def test_the_token_is_private_and_outlives_a_restart_and_a_proxy_needs_it(workspace):
    server = Server(workspace)
    first = server.token
    assert server.get("/").status == 200
    assert server.get("/", PASSED_ON).status == 401
    server.stop()
    file = Path(re.search(r"the token in (\S+):", server.said)[1])
    assert (file.read_text(), open_to_others(workspace.folder / "data")) == (first, {})
    assert holding(first, workspace.store, workspace.spool) == []

    server = Server(workspace)
    assert server.get("/", PASSED_ON | bearer(first)).status == 200
    assert token_of(load_settings(store=workspace.folder / "other")).secret != first
    file.write_text("cut")
    assert token_of(load_settings()).secret == file.read_text() not in (first, "cut")


def test_a_token_that_cannot_be_kept_is_still_made(workspace, caplog):
    (workspace.folder / "data").write_text("in the way")
    one, another = (token_of(load_settings()) for _ in range(2))
    assert (len(one.secret), one.secret != another.secret) == (32, True)
    assert "cannot keep a token" in caplog.text


def test_a_token_that_the_user_set_is_not_printed_or_kept(workspace, monkeypatch):
    monkeypatch.setenv("GPUTRAIL_HTTP_TOKEN", TOKEN)
    assert token_of(load_settings()).describe("127.0.0.1:1") == "http://127.0.0.1:1"
    assert not (workspace.folder / "data").exists()


def is_token_shown_on(log):
    token, stderr = token_of(load_settings()), os.dup(2)
    os.dup2(log.fileno(), 2)
    try:
        said = token.describe("127.0.0.1:1")
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
    assert str(token.file) in said
    return token.secret in said


def test_the_token_stays_out_of_a_log_that_others_can_read(workspace):
    with tempfile.NamedTemporaryFile(dir="/tmp") as log:
        assert is_token_shown_on(log)
        os.fchmod(log.fileno(), 0o640)
        assert not is_token_shown_on(log)
    workspace.folder.chmod(stat.S_IRWXU)
    with open(workspace.folder / "log", "w") as log:
        os.fchmod(log.fileno(), 0o644)
        assert is_token_shown_on(log)
    with socket.socket(socket.AF_UNIX) as journal:
        assert not is_token_shown_on(journal)


@pytest.fixture(params=["sock_diag", "proc"])
def source(request, monkeypatch):
    """Each way of asking the kernel, with the other out of use."""
    unused = "_search_proc" if request.param == "sock_diag" else "_ask_sock_diag"
    monkeypatch.setattr(peers, unused, lambda *_: None)


@pytest.fixture(params=["127.0.0.1", "::ffff:127.0.0.1", "::1"])
def connection(request, source):
    """A client's socket, and the server's for the same connection."""
    if ":" in request.param:
        skip_without_ipv6()
    address = request.param.removeprefix("::ffff:")
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.create_server((address, 0), family=family) as listener:
        client = socket.create_connection((request.param, listener.getsockname()[1]))
        with client, closing(listener.accept()[0]) as accepted:
            yield client, accepted


def test_a_peer_is_known_until_it_closes(connection):
    client, accepted = connection
    assert peers.peer_uid(accepted) == os.geteuid()
    client.shutdown(socket.SHUT_WR)
    assert (accepted.recv(1), peers.peer_uid(accepted)) == (b"", os.geteuid())
    client.close()
    assert peers.peer_uid(accepted) is None


@needs_root
def test_another_users_socket_is_theirs_and_is_not_roots_once_closed(connection):
    client, accepted = connection
    os.fchown(client.fileno(), STRANGER, -1)
    assert peers.peer_uid(accepted) == STRANGER
    client.close()
    assert (accepted.recv(1), peers.peer_uid(accepted)) == (b"", None)


def test_a_port_that_has_passed_to_a_new_connection_does_not_vouch_for_the_old(source, monkeypatch):
    find, replaced = peers._find, []
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.socket() as successor:
        # connect() alone may share a port with another connection, which would refuse our bind().
        client = socket.socket()
        client.bind(("127.0.0.1", 0))
        client.connect(listener.getsockname())

        def reset_and_replace(*ends):
            end = client.getsockname()
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            client.close()
            successor.bind(end)
            successor.connect(listener.getsockname())
            replaced.append(end)
            return wait_until(lambda: find(*ends))

        monkeypatch.setattr(peers, "_find", reset_and_replace)
        with closing(listener.accept()[0]) as accepted:
            assert peers.peer_uid(accepted) is None
        assert replaced
