"""From the transformed jaxpr to Python that a person can read."""
