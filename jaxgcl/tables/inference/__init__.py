"""Inferring what the rows and columns of a `Table` mean."""
