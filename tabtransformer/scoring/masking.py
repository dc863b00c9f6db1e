"""Which of a backbone's columns a model must not read: its label, and those that are ignored.

A masked column is never read, and all of its features are missing in every row. Pretraining shows
each encoder some missing cells in every column, whatever the objective or the recipe.
"""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace

from tabtransformer.data.arrays import covered, with_fields
from tabtransformer.data.names import match
from tabtransformer.errors import UserError, listing, suggestion
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.related import Relations

log = logging.getLogger(__name__)


def without_ignored(
    vocabulary: Vocabulary,
    source: str,
    ignore: Sequence[str],
    setting: str,
    others: Iterable[str] = (),
    key: Sequence[str] = (),
) -> Vocabulary:
    """Mask the ignored columns and the `key`. Check `ignore` for slips, against `others` too."""
    columns, relations = vocabulary.columns, vocabulary.relations
    if ignored := _reading(vocabulary, [*ignore, *key, *_joined_by(vocabulary, ignore)]):
        if set(ignored) == set(columns):
            raise UserError(f"{setting} leaves none of the columns of {source}.")
        log.info("Masking %s, which the backbone has.", listing(ignored), extra={"once": True})
    known = {*vocabulary.roles, *vocabulary.left_out, *others}
    known |= relations.source_columns if relations else set()
    for name in sorted(set(ignore) - with_fields(ignore, known).keys()):
        if hint := suggestion(name, set(columns) - set(ignored)):  # a slip would let it through
            raise UserError(f"{setting} lists {name!r}, which is no column here.{hint}")
        log.warning("%s lists %r, which is no column here.", setting, name)
    return vocabulary.without(ignored)


def without_label(vocabulary: Vocabulary, source: str, label: str) -> Vocabulary:
    """Mask the label, if the backbone has it, and all that is made from it."""
    if not (masked := revealing(vocabulary, label)):
        return vocabulary
    if set(masked) == set(vocabulary.columns):
        raise UserError(f"Without the label {label!r}, none of the columns of {source} is left.")
    made = [name for name in masked if name not in covered([label], masked)]
    also = f", and so {'is' if len(made) == 1 else 'are'} {listing(made)}" if made else ""
    message = "The backbone has the label %r. It is masked in every row%s."
    log.info(message, label, also, extra={"once": True})
    return vocabulary.without(masked)


def revealing(vocabulary: Vocabulary, label: str) -> list[str]:
    """Return the columns that hold the label, summarise it, or are joined by it."""
    names, relations = [label], vocabulary.relations
    for name, table in relations.tables.items() if relations else ():
        assert relations
        names += [f"{name}.{column}" for column in covered([label], table.types)]
        links = map(relations.link, relations.lineage(name))
        joining = [n for own in links for n in (*own.by, *own.by.values(), own.time_column or "")]
        joining += [relations.as_of_column or ""] if relations.is_timed(name) else []
        if match([label], joining):
            names += _all_of(relations, name)
    return _reading(vocabulary, names) if label else []


def pretrained_with(vocabulary: Vocabulary, label: str, ignore: Sequence[str] = ()) -> list[str]:
    """Return the columns to mask that the encoders have learned. Masking makes them forget none.

    So they may recall one for a customer or a shop that they know by its other cells.
    """
    learned = replace(vocabulary.for_pretraining(), unused=())
    return list(dict.fromkeys([*revealing(learned, label), *_reading(learned, ignore)]))


def _joined_by(vocabulary: Vocabulary, ignore: Sequence[str]) -> list[str]:
    """Return the columns of the tables that an ignored feature joins, since they give it away.

    A key that is no feature, such as an id, is ignored already, and goes on joining.
    """
    if not (relations := vocabulary.relations):
        return []
    features = [n for n in ignore if covered([n], vocabulary.roles) or _made_from(relations, [n])]
    names = []
    for name in relations.tables:
        keys = [
            key
            for link in map(relations.link, relations.lineage(name))
            for column in link.by
            for key in (relations.names_of(link.of, column) if link.of else [column])
        ]
        names += _all_of(relations, name) if covered(features, keys) else []
    return names


def _all_of(relations: Relations, table: str) -> list[str]:
    cells = (f"{table}.{column}" for column in relations.tables[table].types)
    return [*relations.outputs_of(table), *cells]


def _reading(vocabulary: Vocabulary, names: Sequence[str]) -> list[str]:
    """Return the columns that these names stand for, and the summaries of those."""
    columns, relations = vocabulary.columns, vocabulary.relations
    made = _made_from(relations, names) if relations else set()
    # Among all its columns, or a name that is masked already would pass to one in another case.
    named = covered(names, vocabulary.roles)
    return [name for name in columns if name in made or name in named]


def _made_from(relations: Relations, names: Sequence[str]) -> set[str]:
    """Return the summaries that read any of these related columns, as `products.brand` is one."""
    made = set()
    for table, own in relations.tables.items():
        read = {
            column if each == table else f"{each}.{column}"
            for each in (table, *relations.lookups_of(table))
            for column in relations.tables[each].types
            if covered(names, relations.names_of(each, column))
        }
        for subject in own.summariser.subjects if own.summariser else ():
            if read & {subject.column, subject.by}:
                made |= {f"{table}.{subject.named(each)}" for each in subject.statistics}
    return made
