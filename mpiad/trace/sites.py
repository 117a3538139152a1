"""Numbers for the places in the user's source.

Instrumented code and the scalar tape name a place by its number.
"""

import functools

from mpiad.errors import Site

SITES: list[Site] = []


@functools.cache
def site_number(site: Site) -> int:
    SITES.append(site)
    return len(SITES) - 1
