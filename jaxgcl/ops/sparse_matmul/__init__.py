"""The product of a sparse matrix with a dense one, in memory linear in both."""

from jaxgcl.ops.sparse_matmul.api import multiply_sparse
from jaxgcl.ops.sparse_matmul.matrix import Features, SparseMatrix, dense
from jaxgcl.ops.sparse_matmul.pattern import Pattern, Plan, build_plan

__all__ = ["Features", "Pattern", "Plan", "SparseMatrix", "build_plan", "dense", "multiply_sparse"]
