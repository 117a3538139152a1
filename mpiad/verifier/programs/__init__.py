"""Programs that use mpiad itself.

Its Python runs unchanged, but jaxprs that communicate are interpreted.
"""
