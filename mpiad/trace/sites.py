"""Numbers for the places in the user's source.

Instrumented code and the scalar tape name a place by its number, which is an index into `SITES`.
The numbers of a file belong to its instrumented code. Once all of that is gone they are released,
and other places take their slots.
"""

from collections import defaultdict, deque

from mpiad.errors import Site

SITES: list[Site] = []


class _SiteNumbers(dict[Site, int]):
    """Gives a site its number on the first lookup."""

    def __init__(self) -> None:
        self._by_file = defaultdict[str, list[Site]](list)
        self._free = deque[int]()

    def __missing__(self, site: Site) -> int:
        if self._free:
            number = self._free.popleft()
            SITES[number] = site
        else:
            number = len(SITES)
            SITES.append(site)
        self[site] = number
        self._by_file[site.file].append(site)
        return number

    def release(self, file: str) -> None:
        self._free.extend(map(self.pop, self._by_file.pop(file, ())))


_numbers = _SiteNumbers()
site_number = _numbers.__getitem__  # Handlers ask for each element, so this is no Python function.
release = _numbers.release
