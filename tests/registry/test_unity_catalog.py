"""MLflow's own client for Unity Catalog, whose requests a stand-in answers in this process."""

import json
import os
import re
from dataclasses import replace
from pathlib import Path

import pytest
from mlflow.exceptions import RestException
from mlflow.store._unity_catalog.registry.rest_store import UcModelRegistryStore
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository
from mlflow.store.artifact.unity_catalog_models_artifact_repo import (
    UnityCatalogModelsArtifactRepository,
)
from mlflow.utils.proto_json_utils import parse_dict

from tabtransformer import load_backbone, load_model
from tabtransformer.errors import UserError
from tabtransformer.registry.catalogue import families
from tabtransformer.registry.store import Store
from tests.registry.test_stores import finetune  # noqa: F401
from tests.support import register


def require(condition, code):
    if not condition:
        raise RestException({"error_code": code, "message": "refused"})


def check_tags(tags):
    require(len(tags) <= 50, "INVALID_PARAMETER_VALUE")
    for key, value in ((tag["key"], tag["value"]) for tag in tags):
        is_plain = re.fullmatch(r"\w{1,255}", key) and value == value.strip()
        require(is_plain and len(value) <= 1000, "INVALID_PARAMETER_VALUE")


class Catalog:
    """Names in lower case, strict tags, pages of one, and files that follow their version."""

    def __init__(self, folder):
        self.folder, self.models, self.is_cut_off = folder, {}, False

    def answer(self, call, name="", version=0, **request):
        if call == "SearchRegisteredModels":
            return self.page("registered_models", [{"name": n} for n in self.models], request)
        name = (name or re.fullmatch("name = '(.*)'", request["filter"])[1]).lower()
        if call == "CreateRegisteredModel":
            require(name not in self.models, "ALREADY_EXISTS")
            self.models[name] = {"versions": [], "aliases": {}, "tags": {}}
        require(name in self.models, "RESOURCE_DOES_NOT_EXIST")
        require(not name.startswith("theirs."), "PERMISSION_DENIED")
        versions, aliases, own_tags = self.models[name].values()
        if call == "SearchModelVersions":
            return self.page("model_versions", versions, request)
        if call == "SetRegisteredModelTag":
            own_tags[request["key"]] = request
            check_tags(own_tags.values())
            return {}
        if call.endswith("RegisteredModel"):
            listed = [{"alias": alias, "version": its} for alias, its in aliases.items()]
            return {
                "registered_model": {"name": name, "aliases": listed, "tags": [*own_tags.values()]}
            }
        if call == "CreateModelVersion":
            version = len(versions) + 1
            new = {"name": name, "version": str(version), "status": "PENDING_REGISTRATION"}
            versions.append(new | request)
        found = versions[int(version or aliases[request["alias"]]) - 1]
        if call == "FinalizeModelVersion":
            require(not self.is_cut_off, "TEMPORARILY_UNAVAILABLE")
            found["status"] = "READY"
        elif call == "SetRegisteredModelAlias":
            aliases[request["alias"]] = version
        elif call == "SetModelVersionTag":
            found["tags"].append(request)
        check_tags(found.get("tags", []))
        return {"model_version": found}

    def page(self, field, items, request):
        end = int(request.get("page_token", 0)) + 1
        return {field: items[end - 1 : end], "next_page_token": str(end) * (end < len(items))}

    def files(self, name, version):
        return LocalArtifactRepository(str(self.folder / name.lower() / str(version)))


@pytest.fixture
def catalog(tmp_path, monkeypatch):
    catalog = Catalog(tmp_path / "catalog")

    def call_endpoint(self, api, body, **_):
        answer = catalog.answer(api.__name__.removesuffix("Request"), **json.loads(body))
        parse_dict(answer, response := self._get_response_from_method(api))
        return response

    monkeypatch.setenv("MLFLOW_REGISTRY_URI", "databricks-uc")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("a request got out"))
    monkeypatch.setattr(UcModelRegistryStore, "_call_endpoint", call_endpoint)
    monkeypatch.setattr(
        UcModelRegistryStore,
        "_get_artifact_repo",
        lambda _, version, name: catalog.files(name, version.version),
    )
    monkeypatch.setattr(
        UnityCatalogModelsArtifactRepository,
        "_get_artifact_repo",
        lambda self, **_: catalog.files(self.model_name, self.model_version),
    )
    return catalog


def test_versions_are_registered_listed_promoted_and_loaded(catalog, finetune, cli):  # noqa: F811
    catalog.models["theirs.risk.fraud"] = None
    name, uri = "main.sales.churn-50", "sqlite:///runs/churn/mlflow.db"
    for seed in (0, 1, 1):
        status, _, errors = cli(*finetune, "model_prefix=Main.Sales.", f"seed={seed}")
        assert status == 0, errors
    assert len(catalog.models[name]["versions"]) == 2
    assert load_model(f"models:/{name}/latest", uri).lineage["seed"] == "1"
    assert load_model(f"models:/{name}@champion", uri).lineage["seed"] == "0"
    assert cli("promote", f"models:/{name}/latest", "--tracking-uri", uri)[0] == 0
    for pipeline in (None, "Main.Sales.churn"):
        (family,) = families(Store(uri), pipeline).values()
        assert [entry.aliases for entry in family.models] == [[], ["champion"]]
    assert not Path("mlflow.db").exists()
    assert "MLFLOW_TRACKING_URI" not in os.environ


def test_tags_are_made_to_fit_and_a_cut_off_upload_is_no_version(catalog, tmp_path, backbone):
    store, tags = Store.for_pipeline(None, str(tmp_path)), {"inputs": "i", "vocabulary": "v" * 1000}
    lineage = tags | {"data": "d" * 1001, "label": "left "}
    uri = register(store, "a.b.churn", replace(backbone, lineage=lineage))
    store.tag(store.resolve(uri), "long", "l" * 1001)
    catalog.is_cut_off = True
    with pytest.raises(UserError, match="TEMPORARILY_UNAVAILABLE"):
        register(store, "a.b.churn", replace(backbone, lineage=tags))

    assert store.latest("a.b.churn-backbone").uri == uri
    assert {u: f.backbone.tags for u, f in families(store).items()} == {
        uri: tags | {"label": "left"}
    }
    assert load_backbone(uri, store.uri).lineage == lineage
    with pytest.raises(UserError, match="never arrived whole"):
        store.resolve("models:/a.b.churn-backbone/2")


def test_settings_that_cannot_work_are_refused(finetune, cli, monkeypatch):  # noqa: F811
    monkeypatch.setattr("mlflow.MlflowClient", lambda *uris: None)  # so that nothing is asked
    assert "needs a path in `experiment`" in cli(*finetune, "tracking_uri=databricks")[2]
    assert "three parts" in cli(*finetune, "tracking_uri=databricks", "experiment=/a")[2]
    for registry in ("databricks", "databricks://prod", "uc:http://127.0.0.1:8080"):
        monkeypatch.setenv("MLFLOW_REGISTRY_URI", registry)
        assert "has no aliases" in cli(*finetune, "tracking_uri=databricks", "experiment=/a")[2]
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", "databricks-uc://prod")
    store = Store.for_reading(None, "models:/a.b.churn-50/1")
    assert (store.uri, store.registry_uri) == ("databricks://prod", "databricks-uc://prod")
