import io

import boto3
import pytest
from moto.server import ThreadedMotoServer

from tabtransformer import storage
from tabtransformer.errors import UserError
from tests.support import customers, vocabulary_of, vocabulary_of_shards


@pytest.fixture(params=["local", "s3"])
def folder(request, tmp_path, monkeypatch):
    if request.param == "local":
        yield str(tmp_path / "folder")
        return
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://{}:{}".format(*server.get_host_and_port()))
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test")
    boto3.Session().client("s3").create_bucket(Bucket="bucket")
    yield f"s3://bucket/{tmp_path.name}"
    server.stop()


def test_a_failed_write_keeps_the_old_file(folder):
    storage.write(f"{folder}/a.gz", b"old")

    def fail_halfway():
        with storage.writing(f"{folder}/a.gz") as file:
            file.write(b"new")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fail_halfway()
    assert storage.read(f"{folder}/a.gz") == b"old"
    assert storage.names_in(folder) == ["a.gz"]


def test_shards_give_the_same_vocabulary_wherever_they_lie(folder):
    frame = customers(300)
    for index, shard in enumerate(frame.iter_slices(100)):
        shard.write_parquet(content := io.BytesIO())
        storage.write(f"{folder}/{index}.parquet", content.getvalue())
    for source in (folder, f"{folder}/*.parquet"):
        assert vocabulary_of_shards(source) == vocabulary_of(frame)


def test_credentials_in_a_uri_are_refused_and_not_repeated():
    with pytest.raises(UserError, match="AWS_") as refusal:
        storage.locate("s3://key:hunter2@bucket/shards")
    assert "hunter2" not in str(refusal.value)
