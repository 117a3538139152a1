"""From the equations of a jaxpr to a graph of NumPy operations."""
