"""Runs each script named on stdin in a child that ends as a program does. Prints its status."""

import json
import os
import runpy
import sys

import torch

torch.compile(lambda x: x + 1, backend="aot_eager")(torch.ones(1))  # for all that it imports
torch.compiler.reset()

for request in sys.stdin:
    script, environment = json.loads(request)
    if child := os.fork():
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        continue
    for descriptor, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(f"{script}.{name}", os.O_WRONLY | os.O_CREAT), descriptor)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(os.path.dirname(script))
    runpy.run_path(script, run_name="__main__")
    break
