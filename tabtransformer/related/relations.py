"""How related tables join the main table, and what is read from each. `Relations` is the recipe.

A table with a time, or with `time: none`, holds *events*, which are summarised. Any other is a
*lookup*, whose cells are added to the rows of the table that it is `of`.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self

from tabtransformer.errors import UserError, listing, suggestion
from tabtransformer.related.summaries import Output, Summariser
from tabtransformer.storage import formats

AS_OF = "_as_of"  # a column of each row's own cut-off. Where it is not null, it beats all else
NO_TIME = "none"
UNKNOWN_ZONE = "unknown"  # local midnights that were written with an offset, or converted to UTC

CellType = Literal["number", "boolean", "text", "time"]
Clock = Literal["time", "number"]  # what events' times and cut-offs are


@dataclass(frozen=True)
class Link:
    """What the user says of a related table."""

    by: Mapping[str, str]  # columns of the table that it joins, each with its own
    time: str | None = None  # a column, or "none"; None for a lookup
    of: str | None = None  # the related table that it joins; None for the main one

    @classmethod
    def parse(cls, by: Any, time: str | None = None, of: str | None = None) -> Self:
        """Take `by` as a name, a list of names, or a map from ours to theirs."""
        names = by if isinstance(by, list | tuple) else [by]
        pairs = list(by.items()) if isinstance(by, Mapping) else [(name, name) for name in names]
        if not pairs or not all(isinstance(name, str) and name for pair in pairs for name in pair):
            raise UserError(f"Give `by` as a column, a list, or {{ours: theirs}}, not as {by!r}.")
        if not all(isinstance(name, str | None) for name in (time, of)):
            raise UserError(f"Give `time` and `of` as names, not as {time!r} and {of!r}.")
        return cls(dict(pairs), time, of)

    @property
    def is_lookup(self) -> bool:
        return self.time is None

    @property
    def time_column(self) -> str | None:
        return None if self.time == NO_TIME else self.time


@dataclass(frozen=True)
class Dates:
    """Times that are only dates. An event may be from any moment of its day, or of its month."""

    zone: str = "UTC"
    are_months: bool = False


@dataclass(frozen=True)
class Relation:
    """One related table, as fitting has settled it."""

    link: Link
    types: Mapping[str, CellType] = field(default_factory=dict)  # of the value columns to read
    key_types: Mapping[str, CellType] = field(default_factory=dict)  # of its own columns of `by`
    dates: Dates | None = None  # None if its times are exact
    null_values: tuple[str, ...] = ()  # what the user said means missing in its files
    singles: tuple[str, ...] = ()  # numbers that were float32, and are rounded so in any input
    held: tuple[str, ...] = ()  # all its columns, at fitting
    summariser: Summariser | None = None

    def stored(self) -> dict[str, Any]:
        own = asdict(replace(self, summariser=None))
        own["link"]["by"] = list(self.link.by.items())  # in order, also if keys get sorted
        return own | {"summariser": self.summariser and self.summariser.stored()}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        own = {**stored, **{key: tuple(stored[key]) for key in ("null_values", "singles", "held")}}
        own["link"] = Link(**stored["link"] | {"by": dict(stored["link"]["by"])})
        own["dates"] = stored["dates"] and Dates(**stored["dates"])
        own["summariser"] = stored["summariser"] and Summariser.from_stored(stored["summariser"])
        return cls(**own)


@dataclass(frozen=True)
class Relations:
    """The fitted recipe for the columns that related tables add. It holds none of their rows."""

    as_of_column: str | None
    tables: Mapping[str, Relation]
    clock: Clock | None = None  # None if no table has a time

    def link(self, name: str) -> Link:
        return self.tables[name].link

    def children(self, parent: str | None) -> list[str]:
        """Return the tables that join this one; with None, the main table."""
        return [name for name, own in self.tables.items() if own.link.of == parent]

    def lookups_of(self, parent: str | None) -> list[str]:
        """Return the lookups whose cells this table's rows get, also by way of each other."""
        own = [name for name in self.children(parent) if self.link(name).is_lookup]
        return [each for name in own for each in (name, *self.lookups_of(name))]

    def lineage(self, name: str) -> list[str]:
        """Return a table, the one that it is `of`, and so on."""
        parent = self.link(name).of
        return [name, *(self.lineage(parent) if parent else ())]

    def is_timed(self, name: str) -> bool:
        return any(self.link(each).time_column for each in self.lineage(name))

    @property
    def is_any_timed(self) -> bool:
        """Whether rows need a cut-off."""
        return any(own.link.time_column for own in self.tables.values())

    def cells(self, parent: str | None) -> dict[str, CellType]:
        """Return the value columns of a table's rows with its lookups, as in `products.brand`."""
        own = dict(self.tables[parent].types) if parent else {}
        for name in self.lookups_of(parent):
            own |= {f"{name}.{column}": held for column, held in self.tables[name].types.items()}
        return dict(sorted(own.items()))

    def outputs_of(self, name: str) -> dict[str, Output]:
        if summariser := self.tables[name].summariser:
            return summariser.outputs
        own = self.tables[name].types if name in self.lookups_of(None) else ()
        return {f"{name}.{each}": Output("cell", f"{name}.{each}", True) for each in own}

    @cached_property
    def outputs(self) -> dict[str, Output]:
        """The columns that it adds, by their full names."""
        return {key: own for name in self.tables for key, own in self.outputs_of(name).items()}

    @property
    def needs(self) -> list[str]:
        """The main table's columns that it reads: those of `by`, and the cut-off's."""
        by = [column for name in self.children(None) for column in self.link(name).by]
        return list(dict.fromkeys([*by, *filter(None, [self.as_of_column])]))

    @property
    def source_columns(self) -> set[str]:
        """The related tables' columns, read or not, by the names that settings may give them."""
        return {
            full
            for name, own in self.tables.items()
            for column in own.held
            for full in self.names_of(name, column)
        }

    def names_of(self, name: str, column: str) -> list[str]:
        """Return `products.brand`, and `purchases.products.brand` if purchases look it up."""
        users = [each for each in self.lineage(name)[1:] if name in self.lookups_of(each)]
        return [f"{name}.{column}", *(f"{user}.{name}.{column}" for user in users)]

    def only(self, outputs: Iterable[str]) -> Self:
        """Return it without the tables that give none of these."""
        wanted = set(outputs)
        used = [name for name in self.tables if not wanted.isdisjoint(self.outputs_of(name))]
        used += [each for name in used for each in self.lookups_of(name) if self.tables[each].types
                 and not self.link(name).is_lookup]  # fmt: skip
        kept = {each for name in used for each in self.lineage(name)}
        fewer = replace(self, tables={n: own for n, own in self.tables.items() if n in kept})
        return fewer if fewer.is_any_timed else replace(fewer, as_of_column=None, clock=None)

    def reading_for(self, outputs: Iterable[str]) -> Self:
        """Return it without the value columns that none of these outputs is made from."""
        wanted, tables = set(outputs), dict(self.tables)
        read = wanted & self.cells(None).keys()
        for name, own in self.tables.items():
            if own.summariser:
                tables[name] = replace(own, summariser=(fewer := own.summariser.only(wanted)))
                looked_up = self.cells(name).keys() - own.types.keys()
                read |= {each if each in looked_up else f"{name}.{each}" for each in fewer.columns}
        for name, own in tables.items():
            types = {each: held for each, held in own.types.items() if f"{name}.{each}" in read}
            tables[name] = replace(own, types=types)
        return replace(self, tables=tables)

    def describe(self) -> str:
        """Say in a line or two for each table how it joins, and what it gives."""
        lines = []
        for name, own in self.tables.items():
            how = f"by {', '.join(own.link.by)}" + (f" of {own.link.of}" if own.link.of else "")
            if own.summariser is None:
                lines.append(f"{name}, {how}: {len(own.types)} looked-up column(s).")
                continue
            notes = [own.summariser.describe().rstrip(".")]
            if own.dates:
                unit = "month" if own.dates.are_months else "day"
                notes.append(f"Its times are dates, so an event counts once its {unit} has ended")
            lines.append(f"{name}, {how}: {'. '.join(notes)}.")
        return "\n".join(lines)

    def stored(self) -> dict[str, Any]:
        tables = [{"name": name} | own.stored() for name, own in self.tables.items()]
        return {"as_of_column": self.as_of_column, "clock": self.clock, "tables": tables}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        tables = {own.pop("name"): Relation.from_stored(own) for own in map(dict, stored["tables"])}
        return cls(stored["as_of_column"], tables, stored["clock"])

    @cached_property
    def digest(self) -> str:
        return formats.digest(self.stored())

    def __hash__(self) -> int:
        return hash(self.digest)


def check_links(links: Mapping[str, Link], given: Collection[str]) -> None:
    """Refuse links that name no table, go in a circle, or have no one meaning."""
    if unknown := [name for name in given if name not in links]:
        raise UserError(
            f"Say how {listing(unknown)} joins the rows: give its `by`, and any `time`."
        )
    for name, link in links.items():
        if not isinstance(name, str) or not name or name.startswith("_") or "." in name:
            raise UserError(f"Name a related table with letters, digits and '_', not {name!r}.")
        if len(set(link.by.values())) < len(link.by):
            raise UserError(
                f"`by` of {name} names one of its columns twice. List it as two tables."
            )
        if link.of is not None and link.of not in links:
            hint = suggestion(link.of, links.keys() - {name})
            raise UserError(f"{name} is `of` {link.of!r}, which is no related table.{hint}")
    for name, link in links.items():
        above: list[str] = []
        while (parent := links[above[-1] if above else name].of) is not None:
            if parent in above:
                raise UserError(f"{listing(above)} join each other in a circle. Remove an `of`.")
            above.append(parent)
        events: Sequence[str] = [each for each in above if not links[each].is_lookup]
        if events and not link.is_lookup and links[above[0]].is_lookup:
            raise UserError(
                f"{name} has many rows for each row of {above[0]}, which is looked up for each "
                f"row of {events[0]}. Summaries of summaries are not made. Reduce {name} to one "
                f"row per {listing(link.by.values())}, and remove its `time`."
            )
