"""Each sets itself up, and returns its step."""

import torch

import gputrail

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LAUNCHES = 1000


def _training():
    torch.manual_seed(0)
    layers = [layer for _ in range(3) for layer in (torch.nn.Linear(1024, 1024), torch.nn.GELU())]
    model = torch.nn.Sequential(*layers).to(DEVICE)
    return model, torch.optim.SGD(model.parameters(), 0.01), torch.randn(512, 1024, device=DEVICE)


def torch_eager():
    model, optimiser, batch = _training()

    def step():
        with gputrail.range("forward", device=True):
            loss = model(batch).square().mean()
        with gputrail.range("backward"):
            loss.backward()
        if DEVICE == "cuda":
            torch.cuda.nvtx.range_push("optimiser")
        optimiser.step(), optimiser.zero_grad()
        if DEVICE == "cuda":
            torch.cuda.nvtx.range_pop()

    return step


def _capture(work):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        work()
    torch.cuda.synchronize()
    with gputrail.range("awaited", stream=side), torch.cuda.stream(side):
        work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), gputrail.range("captured", device=True):
        work()
        gputrail.flush()  # so that gputrail's thread calls the driver in the middle of the capture
    return graph


def torch_graph():
    model, _, batch = _training()
    graph = _capture(torch.no_grad()(lambda: model(batch)))

    def step():
        with gputrail.range("replay", device=True):
            graph.replay()

    step.keep = model, batch  # the graph holds only their addresses
    return step


def torch_streams():
    streams = [torch.cuda.Stream() for _ in range(3)]
    matrix = torch.randn(2048, 2048, device=DEVICE)
    torch.cuda.synchronize()

    def step():
        for number, stream in enumerate(streams):
            with torch.cuda.stream(stream), gputrail.range(f"stream {number}", stream=stream):
                (matrix @ matrix).relu_()
            stream.synchronize()  # kernels that overlap take times that differ from run to run
        for stream in streams:
            with torch.cuda.stream(stream):
                matrix[:8].sum()

    return step


def _cupy_work():
    import cupy

    values = cupy.linspace(0, 1, 1 << 24, dtype=cupy.float32)
    return cupy, values, lambda: cupy.tanh(values * 2 + 1).sum()


def cupy_eager():
    *_, work = _cupy_work()
    return gputrail.range("work", device=True)(work)


def cupy_graph():
    cupy, values, _ = _cupy_work()
    stream, out = cupy.cuda.Stream(non_blocking=True), cupy.empty_like(values)

    def work():
        cupy.sin(values, out=out), cupy.exp(out, out=out)

    work(), cupy.cuda.Device().synchronize()
    with stream:
        stream.begin_capture()
        with gputrail.range("captured", stream=stream):
            work()
        graph = stream.end_capture()

    def step():
        with gputrail.range("replay", stream=stream):
            graph.launch(stream)

    step.keep = values, out
    return step


def cupy_streams():
    cupy, _, work = _cupy_work()
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(3)]
    cupy.cuda.Device().synchronize()

    def step():
        for number, stream in enumerate(streams):
            with stream, gputrail.range(f"stream {number}", device=True):
                work()
            stream.synchronize()

    return step


def gpu_bound():
    matrix = torch.randn(4096, 4096, device=DEVICE, dtype=torch.float16) / 64

    def step():
        with gputrail.range("step"):
            for _ in range(100):
                matrix @ matrix

    return step


def transformer():
    """A step of a model of GPT-2's smallest size, in eager mode."""
    layer = torch.nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True, norm_first=True)
    model = torch.nn.TransformerEncoder(layer, 12, enable_nested_tensor=False).to(DEVICE)
    optimiser = torch.optim.AdamW(model.parameters())
    batch = torch.randn(16, 1024, 768, device=DEVICE)

    def step():
        with gputrail.range("forward"), torch.autocast(DEVICE, torch.bfloat16):
            loss = model(batch).square().mean()
        with gputrail.range("backward"):
            loss.backward()
        optimiser.step(), optimiser.zero_grad()

    return step


def launch_bound():
    value = torch.zeros(8, device=DEVICE)

    def step():
        with gputrail.range("step"):
            for _ in range(LAUNCHES):
                value.add_(1)

    return step


def long_graph():
    kernels, values = launch_bound(), torch.zeros(2, 1024, device=DEVICE)

    def work():  # with a copy and a memset, as a serving engine's graphs have
        kernels(), values[0].copy_(values[1]), values[1].zero_()

    graph = _capture(work)
    return lambda keep=work: graph.replay()
