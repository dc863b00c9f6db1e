"""A Ray head, two worker nodes, an MLflow server and MinIO, as processes on loopback."""

import json
import os
import re
import secrets
import shutil
import socket
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import boto3
import requests

from infra.stack import autoscaling, programs
from infra.stack.processes import Server
from tabtransformer.cluster import session as embedded

HOST = "127.0.0.1"
BUCKET = "tabtransformer"
NODES = ("node-1", "node-2")
CPUS_PER_NODE = 3  # logical: one node alone has room for three workers
USUAL_PORTS = {"minio": 9000, "mlflow": 5000, "jobs": 8265, "gcs": 6379}
OBJECT_STORE_BYTES = 1 << 30


def image_environment() -> dict[str, str]:
    """Return what the Dockerfile sets for Ray and MLflow, so that the nodes here behave alike."""
    text = Path(__file__).parents[1].joinpath("Dockerfile").read_text()
    return dict(re.findall(r'^(?:ENV)? +((?:RAY|MLFLOW)_\w+)="?([^"\s]*)', text, re.MULTILINE))


# Beyond the image's, only what keeps the servers on loopback and quiet.
QUIET = embedded.ENVIRONMENT | {
    "AWS_EC2_METADATA_DISABLED": "true",
    "MINIO_BROWSER": "off",
    "MINIO_UPDATE": "off",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
}


def free_ports(preferred: dict[str, int]) -> dict[str, int]:
    """Return each preferred port, or another where it is taken or is 0."""
    ports = {}
    with ExitStack() as held:
        for name, port in preferred.items():
            probe = held.enter_context(socket.socket())
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                probe.bind((HOST, port))
            except OSError:
                probe.bind((HOST, 0))
            ports[name] = probe.getsockname()[1]
    return ports


class Stack:
    """The servers below one folder. Buckets, models and secrets outlast `down`."""

    def __init__(self, folder: Path, token: str | None = None) -> None:
        self._head_environment: dict[str, str] = {}
        self._head_options: dict[str, Any] = {}
        self.folder = folder.absolute()
        self._file = self.folder / "stack.json"
        self._state: dict[str, Any] = {"token": token} if token else {}
        if self._file.exists():
            self._state = json.loads(self._file.read_text())
        self.servers = {n: Server(self.folder / n) for n in ("minio", "mlflow", "head", *NODES)}

    def url(self, name: str) -> str:
        return f"http://{HOST}:{self._state['ports'][name]}"

    @property
    def environment(self) -> dict[str, str]:
        """What a client needs. The nodes have the same."""
        return {
            "RAY_AUTH_TOKEN": self._state["token"],
            "MLFLOW_TRACKING_URI": self.url("mlflow"),
            "AWS_ENDPOINT_URL": self.url("minio"),
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": self._state["key"],
            "AWS_SECRET_ACCESS_KEY": self._state["secret"],
        }

    def up(self, *names: str, usual_ports: bool = False) -> None:
        """Start those of the named servers, or of all, that are not running, and wait for them."""
        if not any(server.tree() for server in self.servers.values()):
            self._plan(USUAL_PORTS if usual_ports else dict.fromkeys(USUAL_PORTS, 0))
        self.restart(*names)

    def restart(self, *names: str) -> None:
        """As `up`, at the addresses that the stack has."""
        absent = [name for name in names or self.servers if not self.servers[name].tree()]
        # Nodes that start at once may pick the same names for their sockets.
        for wave in ([n for n in absent if n not in NODES], *([n] for n in absent if n in NODES)):
            for name in wave:
                self._start(name)
            for name in wave:
                self.servers[name].wait_until(lambda: self._is_ready(name))  # noqa: B023
        if "minio" in absent:
            client = self.s3()
            with suppress(client.exceptions.BucketAlreadyOwnedByYou):
                client.create_bucket(Bucket=BUCKET)

    def up_with_autoscaler(self, node_types: dict[str, dict[str, int]] | None) -> None:
        """Start a head whose autoscaler may start one node of each type, as local processes.

        With no types, it only watches, as in a KubeRay cluster of a fixed size.
        """
        self.up("minio")
        self._head_environment = {"RAY_enable_autoscaler_v2": "1"}
        self._head_options = {}
        if node_types:
            file, gcs = self.folder / "autoscaling.json", f"{HOST}:{self._state['ports']['gcs']}"
            file.write_text(json.dumps(autoscaling.config(node_types, gcs)))
            self._head_environment |= autoscaling.HEAD_ENVIRONMENT
            # The autoscaler imports its node provider from this package.
            paths = filter(None, (str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")))
            self._head_environment["PYTHONPATH"] = os.pathsep.join(paths)
            self._head_options = {"autoscaling-config": file}
        self.restart("mlflow", "head")

    def down(self) -> list[str]:
        """End the servers, and return the names of those that were running."""
        running = [name for name, server in self.servers.items() if server.tree()]
        for server in reversed(self.servers.values()):
            server.kill()
        if "scratch" in self._state:
            shutil.rmtree(self._state["scratch"], ignore_errors=True)
        return running

    def s3(self) -> Any:
        session = boto3.Session(self._state["key"], self._state["secret"], region_name="us-east-1")
        return session.client("s3", endpoint_url=self.url("minio"))

    def live_nodes(self) -> dict[str, str]:
        """Return the Ray id of each node that the head takes for alive, by its server's name."""
        nodes = self._get("jobs", "/api/v0/nodes").json()["data"]["result"]["result"]
        alive = (node for node in nodes if node["state"] == "ALIVE")
        return {n["labels"].get("stack", n["node_id"]): n["node_id"] for n in alive}

    def _plan(self, ports: dict[str, int]) -> None:
        self.down()
        fresh = {name: secrets.token_hex(16) for name in ("token", "key", "secret")}
        # Not below the folder: the paths of Ray's sockets may have only about a hundred bytes.
        scratch = tempfile.mkdtemp(prefix="tt-", dir="/tmp")
        self._state = fresh | self._state | {"ports": free_ports(ports), "scratch": scratch}
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._file.touch(mode=0o600)
        self._file.write_text(json.dumps(self._state))

    def _start(self, name: str) -> None:
        server, ports = self.servers[name], self._state["ports"]
        # A HOME of its own, with the file that stops Ray probing cloud metadata addresses.
        server.folder.mkdir(exist_ok=True)
        (server.folder / "ray_bootstrap_config.yaml").write_text("{}\n")
        theirs = ("AWS_", "MINIO_", "MLFLOW_", "RAY_ADDRESS", "RAY_API_", "RAY_AUTH_")
        environment = {k: v for k, v in os.environ.items() if not k.startswith(theirs)}
        environment |= image_environment() | QUIET | self.environment
        environment |= {
            "HOME": str(server.folder),
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        }
        if name == "minio":
            environment["MINIO_ROOT_USER"] = self._state["key"]
            environment["MINIO_ROOT_PASSWORD"] = self._state["secret"]
            command = [programs.minio(), "server", "data", f"--address={HOST}:{ports['minio']}"]
        elif name == "mlflow":
            command = [sys.executable, "-m", "mlflow", "server", "--workers=1"]
            command += [f"--host={HOST}", f"--port={ports['mlflow']}"]
            command += ["--backend-store-uri=sqlite:///mlflow.db"]
            command += [f"--artifacts-destination=s3://{BUCKET}/mlflow"]
        else:
            environment["TMPDIR"] = tempfile.mkdtemp(dir=self._state["scratch"])
            if name == "head":
                environment |= self._head_environment
            command = self._ray_command(name)
        server.start(command, environment)

    def _ray_command(self, name: str) -> list[str]:
        ports, own = self._state["ports"], free_ports({"agent": 0, "client": 0})
        options = {
            "node-ip-address": HOST,
            "labels": f"stack={name}",
            "temp-dir": self._state["scratch"],  # at one address, Ray looks for logs in one place
            "num-gpus": 0,
            "object-store-memory": OBJECT_STORE_BYTES,
            "min-worker-port": 0,
            "max-worker-port": 0,
            "dashboard-agent-listen-port": own["agent"],
        }
        if name == "head":
            program = ["-m", "ray.scripts.scripts", "start", "--head"]
            options |= {"num-cpus": 0, "port": ports["gcs"], "dashboard-port": ports["jobs"]}
            options |= {"ray-client-server-port": own["client"]} | self._head_options
        else:
            program = ["-P", str(Path(__file__).with_name("ray_internals.py")), "start"]
            options |= {"num-cpus": CPUS_PER_NODE, "address": f"{HOST}:{ports['gcs']}"}
            options["include-log-monitor"] = "false"  # the head's reads the one folder of logs
        flags = [f"--{key}={value}" for key, value in options.items()]
        return [sys.executable, *program, "--block", *flags]

    def _get(self, name: str, path: str) -> requests.Response:
        headers = {"Authorization": f"Bearer {self._state['token']}"} if name == "jobs" else {}
        response = requests.get(self.url(name) + path, headers=headers, timeout=30)
        response.raise_for_status()
        return response

    def _is_ready(self, name: str) -> bool:
        with suppress(requests.RequestException):
            if name in ("minio", "mlflow"):
                return self._get(
                    name, "/health" if name == "mlflow" else "/minio/health/cluster"
                ).ok
            started = "Ray runtime started" in self.servers[name].log.read_text()
            return started and name in self.live_nodes()
        return False
