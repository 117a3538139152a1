"""From each rank's graph to statements, and from those to one module for all ranks."""
