"""Two CuPy streams at work at once; it needs a GPU. Afterwards: gputrail top --service streams"""

import cupy

import gputrail

SIZE = 2048

gputrail.start(service="streams")
gputrail.instrument_cupy()

matrix = cupy.random.random((SIZE, SIZE), dtype=cupy.float32)
multiplying = cupy.cuda.Stream(non_blocking=True)
sorting = cupy.cuda.Stream(non_blocking=True)
cupy.cuda.Device().synchronize()  # the two streams do not wait for the default one

for _ in range(20):
    gputrail.step()
    with multiplying, gputrail.range("multiply", stream=multiplying, flops=2 * SIZE**3):
        product = matrix @ matrix
    with sorting, gputrail.range("sort", stream=sorting):
        ordered = cupy.sort(matrix, axis=1)
    with gputrail.range("wait"):
        multiplying.synchronize()
        sorting.synchronize()
    with gputrail.range("combine", device=True):  # on the default stream
        total = float((product + ordered).sum())

print(f"total {total:.4g}")
