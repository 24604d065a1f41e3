"""Operations on arrays alone.

In each package, `api` dispatches by platform and shape, and `reference` is the dense formula.
"""
