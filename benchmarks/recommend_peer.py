"""The rival of `python -m benchmarks.recommend`, in an environment with implicit.

    python recommend_peer.py DIRECTORY ITERATIONS

Reads DIRECTORY/train.npz, a matrix of users × items. Writes each user's 20 best items to
DIRECTORY/top.npy, and prints the times as one JSON line.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import scipy.sparse as sp
from implicit.als import AlternatingLeastSquares
from threadpoolctl import threadpool_limits

_TUNED = {"factors": 256, "alpha": 30, "regularization": 100}

if __name__ == "__main__":
    directory = Path(sys.argv[1])
    train = sp.csr_matrix(sp.load_npz(directory / "train.npz"))
    with threadpool_limits(1, "blas"):  # As implicit's manual asks. It runs threads of its own.
        started = time.perf_counter()
        model = AlternatingLeastSquares(
            iterations=int(sys.argv[2]), random_state=0, use_gpu=False, **_TUNED
        )
        model.fit(train, show_progress=False)
        fit_seconds = time.perf_counter() - started
        top = model.recommend(np.arange(train.shape[0]), train, N=20)[0]
    print(json.dumps({"seconds": time.perf_counter() - started, "fit_seconds": fit_seconds}))
    np.save(directory / "top.npy", top)
