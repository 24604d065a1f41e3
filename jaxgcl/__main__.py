"""`python -m jaxgcl` is the `jaxgcl` command."""

from jaxgcl.cli import main

main()
