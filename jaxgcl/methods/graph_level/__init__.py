"""The methods that give an embedding for each graph of a union."""
