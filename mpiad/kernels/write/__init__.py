"""From a form to Python text, which is compiled or printed."""
