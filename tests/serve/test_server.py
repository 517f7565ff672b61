from tests.support.server import Server


def test_it_starts_with_no_store_and_stops_cleanly(workspace):
    server = Server(workspace)
    assert server.get("/healthz").json() == {"status": "ok"}
    assert server.stop().count("\n") == 1
