"""The methods of published papers that give an embedding for each node."""
