"""`init --backbone`: what a pipeline takes from a backbone, in place of inferring it."""

import json
import logging
import os
from collections.abc import Collection
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

from tabtransformer.data.arrays import covered
from tabtransformer.data.names import match
from tabtransformer.errors import UserError, listing
from tabtransformer.features.kinds import ROLES
from tabtransformer.features.vocabulary import Vocabulary
from tabtransformer.labels.target import Target
from tabtransformer.pipeline.config_data import Data
from tabtransformer.pipeline.config_file import settle
from tabtransformer.pipeline.init_related import keys_of_link
from tabtransformer.registry.loading import load_backbone
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.scoring.masking import revealing

log = logging.getLogger(__name__)


def named_backbone(document: dict[str, Any], folder: Path) -> Backbone | None:
    """Load the backbone that a pipeline's keys name, from where `run` will find it."""
    if not isinstance(section := document["finetune"], dict) or not section.get("backbone"):
        return None
    draft = settle(deepcopy(document) | {"data": {}}, (), folder, "")
    section["backbone"] = uri = draft.backbone_uri
    if os.path.isdir(uri):
        return load_backbone(uri)
    from tabtransformer.registry.store import Store, name_in

    if name_in(uri) == draft.backbone_name:
        raise UserError(
            f"{draft.name!r} is the name of the pipeline that pretrains {uri}, and the two would "
            "share a work directory and their models' names. Give another with --name."
        )
    store = Store.for_pipeline(draft.tracking_uri, draft.workdir)
    return load_backbone(uri, store.holding(uri, draft.workdir))


def take_links(section: dict[str, Any], backbone: Backbone, is_labeled: bool) -> None:
    """Join the related tables as the backbone does. Refuse if one of them is not given."""
    if not (relations := backbone.vocabulary.relations):
        if given := section.get("related"):
            raise UserError(
                f"{backbone.source} was pretrained without the related table {listing(given)}. "
                "Leave out --related, or pretrain with it and leave out --backbone."
            )
        return
    given = section.get("related") or {}
    if extra := [name for name in given if name not in relations.tables]:
        raise UserError(
            f"{backbone.source} has no related table {listing(extra)}, only "
            f"{listing(relations.tables)}."
        )
    if absent := [name for name in relations.tables if name not in given]:
        raise UserError(
            f"{backbone.source} was pretrained with the related table(s) {listing(absent)}, and "
            f"stores none of their rows. Give {' '.join(f'--related {n}=PATH' for n in absent)}."
        )
    section["related"] = {n: keys_of_link(relations.link(n)) | given[n] for n in relations.tables}
    if relations.is_any_timed and not section.setdefault("as_of", relations.as_of_column):
        raise UserError(
            f"{backbone.source} summarises events. Give --as-of: the time at which your rows are "
            "judged, or a column that has one per row. Only earlier events count."
        )
    first = relations.link(next(iter(relations.tables)))
    are_keys = not first.is_lookup and {*backbone.vocabulary.own_columns} == {*first.by}
    if is_labeled and not are_keys and not section.get("unlabeled"):
        section["unlabeled"] = deepcopy(section["labeled"])  # related tables join a main one


def take_roles(
    section: dict[str, Any], data: Data, backbone: Backbone, held: Collection[str], source: str
) -> list[str]:
    """List the backbone's columns under their roles. Ignore and return those not `held`."""
    vocabulary = backbone.vocabulary
    outputs = vocabulary.relations.outputs if vocabulary.relations else {}
    masked = {*revealing(vocabulary, data.label or ""), *covered(data.left_out, vocabulary.columns)}
    own = [name for name in vocabulary.columns if name not in masked and name not in outputs]
    present = match(own, held)
    if own and not present:
        key = "".join(f" --key {name}" for name in json.loads(backbone.lineage.get("key", "[]")))
        raise UserError(
            f"{source} has none of the columns of {backbone.source}, such as {listing(own, 3)}. "
            f"If it only names rows, give those too: --unlabeled PATH{key or ' --key COLUMN'}."
        )
    if absent := [name for name in own if name not in present]:
        message = "%s lacks %s, which the backbone has. Listed in data.ignore, and so masked."
        log.warning(message, source, listing(absent))
    listed = match(own, [name for names in data.roles.values() for name in names])
    for role in ROLES:
        theirs = [name for name in present if vocabulary.roles[name] == role]
        section[role] = [*(name for name in theirs if name not in listed), *data.roles[role]]
    section["ignore"] = [*data.ignore, *(name for name in absent if name not in listed)]
    return absent


def as_shown(
    used: Vocabulary, data: Data, target: Target | None, held: Collection[str], absent: list[str]
) -> Vocabulary:
    """Return the main table's features for `init` to print, and why each other column is none."""
    outputs = used.relations.outputs if used.relations else {}
    features = [
        each if each.head_only else replace(each, reason="as in the backbone")
        for each in used.features
        if each.column not in outputs
    ]
    known = match([each.column for each in features], held).values()
    left_out = {name: "not in the backbone" for name in held if name not in known}
    left_out |= dict.fromkeys(match(data.key, left_out).values(), "the key")
    left_out |= {name: "masked" for name in used.unused if name not in outputs}
    left_out |= dict.fromkeys(absent, "masked, since the rows lack it")
    label, task = data.label or "", f", {target.task}" if target else ""
    name = match([label], left_out).get(label, label)
    left_out[name] = f"the label{task}" + ", masked" * (name in used.unused)
    return replace(used, features=features, left_out=left_out)
