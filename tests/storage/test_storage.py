"""Files, locks and artifacts, in a local folder and on MinIO."""

import io
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from infra.stack import BUCKET
from tabtransformer import load_backbone
from tabtransformer.data.listing import list_files
from tabtransformer.data.reading import open_shard, read_table
from tabtransformer.errors import OutageError, UserError
from tabtransformer.registry.store import Store
from tabtransformer.storage import fs, locking, s3
from tabtransformer.storage import locking as claims
from tests.support import (
    customers,
    register,
    running_stack,
    scan_files,
    vocabulary_of,
    vocabulary_of_shards,
)


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with running_stack(tmp_path_factory.mktemp("stack"), "minio") as stack:
        yield stack


@pytest.fixture
def remote(stack, tmp_path):
    return f"s3://{BUCKET}/{tmp_path.name}"


@pytest.fixture(params=["local", pytest.param("s3", marks=pytest.mark.servers)])
def folder(request, tmp_path):
    return request.getfixturevalue("remote") if request.param == "s3" else str(tmp_path / "folder")


def test_a_failed_write_keeps_the_old_file(folder):
    fs.write(f"{folder}/a.gz", b"old")

    def fail_halfway():
        with fs.writing(f"{folder}/a.gz") as file:
            file.write(b"new")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fail_halfway()
    assert fs.read(f"{folder}/a.gz") == b"old"
    assert fs.names_in(folder) == ["a.gz"]


def test_shards_give_the_same_vocabulary_wherever_they_lie(folder):
    frame = customers(300)
    for index, shard in enumerate(frame.iter_slices(100)):
        shard.write_parquet(content := io.BytesIO())
        fs.write(f"{folder}/{index}.parquet", content.getvalue())
    for source in (folder, f"{folder}/*.parquet"):
        assert vocabulary_of_shards(source) == vocabulary_of(frame)


def test_credentials_in_a_uri_are_refused_and_not_repeated():
    with pytest.raises(UserError, match="AWS_") as refusal:
        fs.locate("s3://key:hunter2@bucket/shards")
    assert "hunter2" not in str(refusal.value)


def test_a_listing_goes_past_its_first_page(stack, remote, tmp_path):
    names, client = [f"{index:04}.parquet" for index in range(1010)], stack.s3()
    with ThreadPoolExecutor(8) as pool:
        list(
            pool.map(lambda n: client.put_object(Bucket=BUCKET, Key=f"{tmp_path.name}/{n}"), names)
        )
    assert [file.uri for file in list_files([remote])] == [f"{remote}/{name}" for name in names]


def test_an_object_too_large_for_one_copy_is_written(remote, monkeypatch):
    monkeypatch.setattr(fs, "LARGEST_S3_COPY", 1 << 20)
    fs.write(f"{remote}/large", content := bytes(range(256)) * 40_000)
    assert (fs.names_in(remote), fs.read(f"{remote}/large")) == (["large"], content)


def test_text_on_s3_is_read_through_a_copy_there(remote):
    fs.write(f"{remote}/rows.data", b"a,b\n1,x\n2,y\n")
    for _ in range(2):
        table = scan_files([remote], workdir=remote)
        assert [batch["b"].to_pylist() for batch in read_table(table, ["b"])] == [["x", "y"]]


def test_a_read_outlasts_a_restart_of_the_server(stack, remote):
    fs.write(f"{remote}/a", b"kept")
    stack.servers["minio"].kill()
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(fs.read, f"{remote}/a")
        stack.restart("minio")
        assert reading.result() == b"kept"


def test_a_damaged_shard_is_told_from_an_outage(stack, remote, monkeypatch):
    monkeypatch.setattr(s3, "ATTEMPTS", 1)
    customers(300).write_parquet(content := io.BytesIO())
    fs.write(f"{remote}/whole.parquet", whole := content.getvalue())
    fs.write(f"{remote}/damaged.parquet", whole[:4] + bytes(600) + whole[604:])
    good, damaged = (scan_files([f"{remote}/{name}.parquet"]) for name in ("whole", "damaged"))
    with pytest.raises(UserError, match=r"damaged\.parquet as parquet") as refusal:
        list(read_table(damaged, ["plan"]))
    assert (refusal.type, type(refusal.value.__cause__)) == (UserError, OSError)
    with pytest.raises(OutageError), open_shard(good.shards[0], 0):
        raise OSError("a request failed, and the server is back")
    stack.servers["minio"].kill()
    try:
        with pytest.raises(OutageError):
            list(read_table(good, ["plan"]))
    finally:
        stack.restart("minio")


def test_mlflow_may_keep_artifacts_on_s3_itself(remote, tmp_path, backbone):
    store = Store(f"sqlite:///{tmp_path}/mlflow.db")
    store.client.create_experiment("direct", remote)
    uri = register(store, "direct", backbone)
    assert store.resolve(uri).artifacts.startswith(remote)
    assert load_backbone(uri, store.uri).digest == backbone.digest


def test_runs_take_turns(folder):
    fs.write(counter := f"{folder}/counter", b"0")
    ready = threading.Barrier(4)

    def add_one(_):
        ready.wait()
        with locking.hold(f"{folder}/lock"):
            seen = int(fs.read(counter))
            time.sleep(0.1)
            fs.write(counter, b"%d" % (seen + 1))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_one, range(4)))
    assert fs.read(counter) == b"4"


def test_a_claim_clears_what_killed_commands_left_and_spares_a_live_one(folder):
    def leave_behind(name):
        fs.write(f"{folder}/.{name}.0123abcd{fs.PARTIAL}", b"half")
        fs.write(f"{folder}/.{name}{claims.SCRATCH}/copy", b"rows")

    fs.write(f"{folder}/.mine.partial", b"a user's")
    for name in ("a.csv", "b.csv"):
        leave_behind(name)
        fs.write(f"{folder}/.{name}{claims.LOCK}", b"")
    with claims.claim(f"{folder}/a.csv") as scratch:
        assert fs.names_in(folder) == [f".a.csv{claims.LOCK}", ".mine.partial"]
        fs.write(f"{scratch}/copy", b"rows")
        with fs.writing(f"{folder}/a.csv") as file, claims.claim(f"{folder}/c.csv"):
            file.write(fs.read(f"{scratch}/copy"))
    assert fs.names_in(folder) == [".mine.partial", "a.csv"]


def test_a_link_is_written_through_and_a_pipe_is_refused(tmp_path):
    (tmp_path / "link").symlink_to("elsewhere/file")
    for content in (b"new", b"again"):
        fs.write(str(tmp_path / "link"), content)
        assert (tmp_path / "elsewhere/file").read_bytes() == content
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UserError, match="a device or a pipe"):
        fs.write(str(tmp_path / "pipe"), b"")


def test_the_lease_of_a_frozen_run_expires_and_that_run_registers_nothing(remote, monkeypatch):
    monkeypatch.setattr(locking, "LEASE_SECONDS", 1)
    monkeypatch.setattr(locking, "RENEWALS_PER_LEASE", 0.001)
    with locking.hold(f"{remote}/lock") as frozen, locking.hold(f"{remote}/lock") as later:
        monkeypatch.setattr(locking, "LEASE_SECONDS", 600)
        with pytest.raises(UserError, match="has taken over"):
            frozen.confirm()
        later.confirm()
