"""An element's row leaves out what can be large and is always its array's: the command, notes and the like."""

from __future__ import annotations

from collections.abc import Callable

from msgspec.structs import replace

from rmgr.model.records import JobRecord, Launch

# No real job has it, since each has a command or a script.
_THE_ARRAYS = Launch()


def own_part(element: JobRecord) -> JobRecord:
    needs = replace(element.needs, hosts=()) if element.needs.hosts else element.needs
    return replace(element, launch=_THE_ARRAYS, notes=(), depend=None, needs=needs)


def whole(record: JobRecord, array_of: Callable[[int], JobRecord | None]) -> JobRecord:
    """Fills in what `own_part` left out. `array_of` finds an array by its number."""
    if record.launch == _THE_ARRAYS and record.index is not None and (array := array_of(record.number)):
        record.launch, record.notes, record.depend = array.launch, array.notes, array.depend
        if array.needs.hosts:
            record.needs = replace(record.needs, hosts=array.needs.hosts)
    return record
