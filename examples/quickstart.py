import gputrail

gputrail.start(service="trainer", version="v42")

for _ in range(100):
    gputrail.step()
    with gputrail.range("train_step"):
        with gputrail.range("forward", batch=32):
            squares = [n * n for n in range(20_000)]
        with gputrail.range("loss"):
            total = sum(squares)

gputrail.stop()

store = gputrail.open_store()
store.sql("select name, execution_count, p50_ns, p99_ns from node_stats order by name").show()
