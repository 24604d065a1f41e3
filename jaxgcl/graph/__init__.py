"""The graph on the host, the padded graph on the device, and propagation over them."""
