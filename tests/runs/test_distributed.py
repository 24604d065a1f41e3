"""`jaxgcl fit --distributed` as two local processes of a simulated Slurm job."""

import os
import re
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

from jaxgcl.training import stores

# The first process is slow to write. Each reports whether the run was finished when it returned.
SCRIPT = """
import atexit, pathlib, time
from jaxgcl import cli
from jaxgcl.runs import outputs
finish_run = outputs.finish_run
outputs.finish_run = lambda *args, **kwargs: time.sleep(2) or finish_run(*args, **kwargs)
try:
    cli.main()
finally:
    print("finished:", pathlib.Path("run/metrics.json").exists())
"""


@pytest.fixture
def start_job(tmp_path):
    processes = []

    def start_processes(flags):
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        environment = os.environ | {
            "SLURM_JOB_ID": "1",
            "SLURM_STEP_NODELIST": "127.0.0.1",
            "SLURM_NTASKS": "2",
            "SLURM_LOCALID": "0",
            "JAX_COORDINATOR_PORT": str(port),
            "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}",
        }
        flags = f"fit --distributed --edges edges.csv --features x.npy --out run {flags}"
        command = [sys.executable, "-c", SCRIPT, *flags.split(), "--method=dgi", "--set=width=4"]
        options = {"cwd": tmp_path, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        for index in "01":
            task = environment | {"SLURM_PROCID": index}
            processes.append(subprocess.Popen(command, env=task, text=True, **options))
        return processes[-2:]

    (tmp_path / "edges.csv").write_text("source,target\n0,1\n1,2\n2,3\n")
    np.save(tmp_path / "x.npy", np.eye(4))
    yield start_processes
    for process in processes:
        process.kill()


def test_sigterm_leaves_a_checkpoint_and_all_processes_wait_for_the_results(start_job, tmp_path):
    checkpoint = tmp_path / "run/checkpoint.safetensors"
    processes, deadline = start_job("--steps 100000000"), time.monotonic() + 200
    while not checkpoint.exists() and processes[0].poll() is None and time.monotonic() < deadline:
        time.sleep(0.05)
    processes[1].terminate()
    outputs = [process.communicate(timeout=100)[0] for process in processes]
    assert [process.returncode for process in processes] == [-signal.SIGTERM] * 2, outputs
    step = int(re.search(r"SIGTERM: saved step (\d+)", outputs[0])[1])
    assert len(stores.open_store(checkpoint).read()[0]["losses"]) == step > 1

    processes = start_job(f"--steps {step + 2} --resume")
    outputs = [process.communicate(timeout=200)[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0], outputs
    assert all("finished: True" in output for output in outputs)
    assert ["Wrote" in output for output in outputs] == [True, False]
