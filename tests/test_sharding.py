import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from numpy.testing import assert_allclose

import jaxgcl as gcl
from tests import sharded


def launch(*arguments):
    command = [sys.executable, sharded.__file__, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=400, check=False)


def two_hosts(checkpoint, roles):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(launch, [address] * 2, range(2), [checkpoint] * 2, roles))


def test_simulated_devices_match_one_and_share_the_work():
    result = launch()
    assert result.returncode == 0, result.stderr


def test_two_processes_match_one_and_resume_after_a_kill(tmp_path):
    survivor, killed = two_hosts(tmp_path / "run", ["trains", "dies"])
    assert survivor.returncode != 0 and killed.returncode == -9, survivor.stderr
    results = two_hosts(tmp_path / "run", ["compares", "compares"])
    unbroken = gcl.fit(sharded.KEY, sharded.graph(), sharded.GCA, steps=30)
    for result in results:
        assert result.returncode == 0, result.stderr
        assert "step 1\n" not in result.stderr and "step 30\n" in result.stderr
        assert_allclose(json.loads(result.stdout.splitlines()[-1]), unbroken.losses, rtol=1e-4)
    assert [path.name for path in tmp_path.glob("*.model*")] == ["run.model0"]
    z = [m.embed(sharded.graph()) for m in (gcl.load(tmp_path / "run.model0"), unbroken)]
    assert_allclose(*z, atol=1e-4)
