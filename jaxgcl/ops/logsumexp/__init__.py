"""The log-sum-exp of all inner products between rows, which is under every InfoNCE loss."""

from jaxgcl.ops.logsumexp.operands import LOG_ZERO, Pairs
from jaxgcl.ops.logsumexp.ring import compute_candidate_log_sums, compute_view_log_sums

__all__ = ["LOG_ZERO", "Pairs", "compute_candidate_log_sums", "compute_view_log_sums"]
