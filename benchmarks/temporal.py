"""How the time of point-in-time prediction grows with the events and with the label times.

Run `python -m benchmarks.temporal`. Each case is one `jaxgcl fit`, compilation included.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

_NODE_COUNT, _ROWS_PER_TIME, _DAY_COUNT = 5000, 500, 1000
_CASES = (100_000, 10), (1_000_000, 10), (100_000, 100)  # Events and label times.


def write_tables(directory: Path, event_count: int, time_count: int) -> None:
    """Write payments between accounts, and labels that depend on the accounts' amounts."""
    rng, origin = np.random.default_rng(0), pd.Timestamp("2020")
    risks = rng.normal(size=_NODE_COUNT)
    sources, targets = rng.integers(_NODE_COUNT, size=(2, event_count))
    edges = pd.DataFrame({"source": sources, "target": targets})
    edges["amount"] = rng.lognormal(risks[sources]).round(2)
    edges["date"] = origin + pd.to_timedelta(
        rng.integers(86_400 * _DAY_COUNT, size=event_count), "s"
    )
    edges.to_csv(directory / "edges.csv", index=False)
    days = np.linspace(100, _DAY_COUNT, time_count).round()
    ids = np.concatenate([rng.choice(_NODE_COUNT, _ROWS_PER_TIME, replace=False) for _ in days])
    labels = pd.DataFrame(
        {"id": ids, "date": origin + pd.to_timedelta(days.repeat(_ROWS_PER_TIME), "D")}
    )
    labels["flagged"] = np.where(risks[ids] + rng.normal(size=len(ids)) > 1, "yes", "no")
    labels.to_csv(directory / "labels.csv", index=False)


def main() -> None:
    """Print the seconds of each case."""
    flags = "--edges edges.csv --directed --labels labels.csv --label flagged --out run"
    for event_count, time_count in _CASES:
        with tempfile.TemporaryDirectory() as directory:
            write_tables(Path(directory), event_count, time_count)
            started = time.perf_counter()
            subprocess.run(
                [sys.executable, "-m", "jaxgcl", "fit", *flags.split()],
                cwd=directory,
                env=os.environ | {"JAXGCL_CACHE": directory},
                check=True,
                stdout=subprocess.DEVNULL,
            )
            seconds = time.perf_counter() - started
        print(f"{event_count:,} events, {time_count} label times: {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
