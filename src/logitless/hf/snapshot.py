"""The rule for every fast path: it runs only while all that it skips is the very code and settings that were examined.

An examination notes in a `Snapshot` each function, hook table and setting that its verdict depends on. A `Memo` keeps
the verdict, and before each use compares what was noted with what is there now, by identity and in loops that run in
C. Any difference has the examination run again.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sized
from operator import contains, getitem, is_
from typing import Any, TypeVar

from torch import Tensor, nn

from logitless.compat.autograd import version
from logitless.compat.modules import BUFFERS, CHILDREN, PARAMETERS
from logitless.hf.errors import Unsupported

Verdict = TypeVar("Verdict")
_MOST_VERDICTS = 64
_MANY_NAMES = 4
_is_disjoint: Callable[[Any, frozenset[Any]], bool] = type({}.keys()).isdisjoint


class Snapshot:
    def __init__(self) -> None:
        # Each entry is under the ids of its place, so that nothing is compared twice.
        self._notes: dict[str, dict[Any, tuple[Any, ...]]] = {
            kind: {} for kind in ("items", "absent", "fields", "sizes", "versions")
        }
        self._columns: list[tuple[Any, ...]] = []
        self._key_views: tuple[Any, ...] = ()
        self._absent_sets: tuple[frozenset[Any], ...] = ()
        self._owners: dict[type, dict[str, type]] = {}

    def item(self, table: Any, key: Any, owner: Any = None) -> Any:
        """Note `table[key]` or its absence, and return it or None. `owner` is the class whose `vars` are the table."""
        place = id(owner or table), key
        if isinstance(table, list) or key in table:
            return self._note("items", place, table, key, table[key])
        self._note("absent", place, table, key)
        return None

    def field(self, holder: Any, name: str) -> Any:
        """Note a slot, such as `__class__` or `__code__`, and return its value."""
        return self._note("fields", (id(holder), name), holder, name, getattr(holder, name))

    def size(self, container: Sized, owner: Any = None) -> None:
        self._note("sizes", id(owner or container), container, len(container))

    def version(self, tensor: Tensor) -> None:
        self._note("versions", id(tensor), tensor, version(tensor))

    def contents(self, container: dict[Any, Any] | list[Any]) -> list[Any]:
        """Note every entry and that there are no more, and return the values."""
        self.size(container)
        keys = range(len(container)) if isinstance(container, list) else list(container.keys())
        return [self.item(container, key) for key in keys]

    def class_attribute(self, cls: type, name: str) -> Any:
        """Note what `name` means on the class, inherited or not, and return it unbound or None."""
        if cls not in self._owners:
            self._owners[cls] = {}
            for each in reversed(cls.__mro__[:-1]):
                self._owners[cls].update(dict.fromkeys(vars(each), each))
                self.size(vars(each), each)  # One note covers every name that the class might gain.
        owner = self._owners[cls].get(name)
        return None if owner is None else self.item(vars(owner), name, owner)

    def attributes(self, module: nn.Module, names: Iterable[str]) -> list[Any]:
        """Note what each name means on the module, and return the values. Weights are left out: engines swap them."""
        state, cls, values = vars(module), self.field(module, "__class__"), list[Any]()
        self.size(self.item(state, CHILDREN))
        self.size(state[BUFFERS])
        tables = state, state[CHILDREN], state[BUFFERS], state[PARAMETERS]
        for name in names:
            inherited = self.class_attribute(cls, name)
            table = next((each for each in tables if name in each), tables[-1] if inherited is None else state)
            if not isinstance(table.get(name), Tensor) or not (name in ("weight", "bias") or table is tables[-1]):
                values += inherited, self.item(state, name), self.item(table, name)
        return [value for value in values if value is not None]

    def include(self, other: "Snapshot") -> None:
        for kind, notes in other._notes.items():
            self._notes[kind].update(notes)

    def seal(self) -> None:
        """Arrange the notes for `holds`."""
        self._owners.clear()
        notes = {kind: list(each.values()) for kind, each in self._notes.items()}
        notes["absent"] = self._group_absent(notes["absent"])
        widths = zip(notes.values(), (3, 2, 3, 2, 2), strict=True)
        self._columns = [tuple(note[at] for note in each) for each, width in widths for at in range(width)]

    def _group_absent(self, notes: list[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
        """Have a dict that must lack many names compared with all at once, by its own few keys. Return the rest."""
        groups = defaultdict[int, list[tuple[Any, ...]]](list)
        for note in notes:
            groups[id(note[0])].append(note)
        large = {at: each for at, each in groups.items() if len(each) >= _MANY_NAMES and type(each[0][0]) is dict}
        self._key_views = tuple(each[0][0].keys() for each in large.values())
        self._absent_sets = tuple(frozenset(key for _, key in each) for each in large.values())
        return [note for note in notes if id(note[0]) not in large]

    def holds(self) -> bool:
        tables, keys, items, lacking, absent, holders, names, fields, sized, sizes, tensors, versions = self._columns
        try:
            return (
                tuple(map(len, sized)) == sizes
                and all(map(is_, map(getitem, tables, keys), items))
                and not any(map(contains, lacking, absent))
                and all(map(_is_disjoint, self._key_views, self._absent_sets))
                and all(map(is_, map(getattr, holders, names), fields))
                and (not tensors or tuple(map(version, tensors)) == versions)
            )
        except (LookupError, AttributeError, ValueError):  # Something was deleted.
            return False

    def _note(self, kind: str, place: Any, *note: Any) -> Any:
        self._notes[kind].setdefault(place, note)
        return note[-1]


class Memo:
    """Verdicts, each kept for as long as its snapshot holds. A copy starts empty."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[Snapshot, Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Memo, ()

    def get(self, key: Hashable, examine: Callable[[Snapshot], Verdict], into: Snapshot | None = None) -> Verdict:
        """Return what `examine` returns, or raise what it raises. `into` is for a verdict that rests on this one."""
        entry = self._entries.get(key)
        if entry is None or not entry[0].holds():
            self._forget(everything_stale=entry is not None)
            entry = self._entries[key] = _examined(examine)
        snapshot, verdict = entry
        if into is not None:
            into.include(snapshot)
        if isinstance(verdict, Unsupported):
            raise type(verdict)(*verdict.args)  # A new one, since raising the same one again lengthens its traceback.
        return verdict

    def _forget(self, everything_stale: bool) -> None:
        """After a change, other stale snapshots go too, since they keep replaced modules and their weights alive."""
        entries = list(self._entries.items())[-_MOST_VERDICTS:]
        self._entries = {key: entry for key, entry in entries if not everything_stale or entry[0].holds()}


def _examined(examine: Callable[[Snapshot], Any]) -> tuple[Snapshot, Any]:
    snapshot = Snapshot()
    try:
        verdict = examine(snapshot)
    except Unsupported as error:
        verdict = type(error)(*error.args)  # Without the traceback, whose frames hold the call's tensors.
    snapshot.seal()
    return snapshot, verdict
