"""Facts about a jaxpr's values, found without changing it."""
