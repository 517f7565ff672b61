"""Runs several jobs of faulty_job.py side by side, each rank recorded in a fork of this process.

Its argument is a JSON list of each job's variables. The ranks are killed when this process is.
"""

import ctypes
import json
import os
import signal
import sys

import faulty_job
import torch

import gputrail

PR_SET_PDEATHSIG = 1

torch.optim.SGD([torch.ones(1)])  # for all that it imports
for job in json.loads(sys.argv[1]):
    os.makedirs(job["FOLDER"])
    for rank in range(int(job["WORLD_SIZE"])):
        if os.fork() == 0:
            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
            os.environ.update(job, RANK=str(rank))
            os.dup2(os.open(f"{job['FOLDER']}/{rank}.err", os.O_WRONLY | os.O_CREAT), 2)
            gputrail.start()
            gputrail.instrument_torch()  # as `gputrail run` does
            faulty_job.main()
            sys.exit()
while True:
    try:
        os.wait()
    except ChildProcessError:
        signal.pause()
