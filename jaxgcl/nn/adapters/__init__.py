"""Running the modules of each framework as pure functions."""
