"""A small graph, and helpers that write it and inspect what was read."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import scipy.sparse as sp

NODE_COUNT = 120
NODE_IDS = np.arange(NODE_COUNT)
SOURCES = np.tile(NODE_IDS, 4)
TARGETS = (SOURCES + np.repeat([1, 5, 17, 40], NODE_COUNT)) % NODE_COUNT
EDGE_COUNT = len(SOURCES)
EDGES = pd.DataFrame({"source": SOURCES, "target": TARGETS})


def write_csv(name, columns, **options):
    pd.DataFrame(columns).to_csv(name, index=False, **options)
    return name


def write_parquet(name, columns):
    pq.write_table(pa.table(columns), name)
    return name


def make_pairs(sources, targets):
    return {frozenset((str(a), str(b))) for a, b in zip(sources, targets, strict=True)}


def get_pairs(tables):
    rows, columns = tables.adjacency().nonzero()
    return make_pairs(tables.ids[rows], tables.ids[columns])


def get_features(tables):
    features = tables.host_features()
    return features.toarray() if sp.issparse(features) else np.asarray(features)


def get_kinds(tables):
    return {column.name: column.kind for column in tables.columns.encodings}
