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
store.sql("select name, p50_ns, execution_count from node_stats where service = 'trainer'").show()
