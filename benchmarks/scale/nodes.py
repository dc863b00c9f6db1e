"""The bytes that each of four nodes receives, while its worker reads a pass over a table from S3.

The nodes are network namespaces, inside one that has no way out. So it needs root and iproute2.
"""

import json
import os
import pickle
import secrets
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import boto3
from botocore.exceptions import BotoCoreError, ClientError

from infra.stack import QUIET, programs
from tabtransformer.backbone.distributed import share_of
from tabtransformer.data.scan import scan
from tabtransformer.data.sources import Files
from tabtransformer.evaluation import speed
from tabtransformer.features.builder import Builder
from tabtransformer.pipeline.pretrain.shuffle import Shuffle
from tabtransformer.settings import PretrainSettings, VocabularySettings

NODES, BATCH_ROWS, PORT = 4, 8192, 9000
WORKER = """
import pickle, sys
rows, share = pickle.load(sys.stdin.buffer)
print(sum(chunk.shape[0] * chunk.shape[1] for chunk in rows.batches(0, share)))
"""


def received(table: Path) -> str:
    inside = "unshare", "--mount", "--net", sys.executable, "-m", __name__, str(table)
    return subprocess.run(inside, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def _run(line: str) -> str:
    return subprocess.run(line.split(), check=True, stdout=subprocess.PIPE, text=True).stdout


def _add_node(node: int) -> None:
    _run(f"ip netns add node{node}")
    _run(f"ip link add to{node} type veth peer name eth0 netns node{node}")
    for where, link, host in (("", f"to{node}", 1), (f"-n node{node}", "eth0", 2)):
        _run(f"ip {where} address add 10.9.{node}.{host}/24 dev {link}")
        _run(f"ip {where} link set {link} up")


def _bytes_to(node: int) -> int:
    (link,) = json.loads(_run(f"ip -json -statistics -n node{node} link show eth0"))
    return link["stats64"]["rx"]["bytes"]


def _create_bucket() -> None:
    for _ in range(100):
        with suppress(BotoCoreError, ClientError):
            boto3.client("s3").create_bucket(Bucket="work")
            return
        time.sleep(0.2)
    sys.exit("MinIO did not start.")


def _measure(folder: str) -> str:
    table = scan(Files([folder]))
    vocabulary = Builder.for_table(table, VocabularySettings()).preview(table)
    settings = PretrainSettings(steps=table.rows // BATCH_ROWS, batch_size=BATCH_ROWS)
    (shuffle := Shuffle.of("s3://work/run", "inputs", table, vocabulary, 0, settings)).write(map)
    lines = []
    for node in range(NODES):
        _add_node(node)
        share = share_of(BATCH_ROWS, node, NODES)
        rows = subprocess.check_output(
            ["ip", "netns", "exec", f"node{node}", sys.executable, "-c", WORKER],
            input=pickle.dumps((shuffle.rows, slice(share.start, share.stop))),
            env=os.environ | {"AWS_ENDPOINT_URL": f"http://10.9.{node}.1:{PORT}"},
        )
        own, got = int(rows) * shuffle.rows.row.itemsize, _bytes_to(node)
        lines.append([str(node), f"{own / 1e6:.1f}", f"{got / 1e6:.1f}", f"{got / own:.2f}"])
    return speed.table(("Node", "Its share of the ids, MB", "Received, MB", "Ratio"), lines)


def main(table: str) -> None:
    _run("mount -t tmpfs none /run")
    _run("ip link set lo up")
    for name in [name for name in os.environ if name.startswith("AWS_") or "PROXY" in name.upper()]:
        del os.environ[name]
    secret = secrets.token_hex(16)
    os.environ |= QUIET | {"MINIO_ROOT_USER": "nodes", "MINIO_ROOT_PASSWORD": secret}
    os.environ |= {"AWS_ACCESS_KEY_ID": "nodes", "AWS_SECRET_ACCESS_KEY": secret}
    os.environ |= {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{PORT}", "AWS_REGION": "us-east-1"}
    with tempfile.TemporaryDirectory() as folder:
        line = [programs.minio(), "server", folder, f"--address=:{PORT}", "--quiet"]
        with subprocess.Popen(line, stdout=subprocess.DEVNULL) as server:
            try:
                _create_bucket()
                print(_measure(table))
            finally:
                server.kill()


if __name__ == "__main__":
    main(sys.argv[1])
