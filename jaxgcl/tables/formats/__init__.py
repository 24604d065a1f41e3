"""From files and frames to `Table`."""
