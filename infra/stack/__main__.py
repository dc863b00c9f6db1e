"""`make stack` and `make stack-down`."""

import argparse
import shlex
import sys
from pathlib import Path

from infra.stack import BUCKET, CPUS_PER_NODE, NODES, Stack, programs
from tabtransformer.errors import UserError

FOLDER = Path("runs/stack")


def up(stack: Stack) -> None:
    print("Starting Ray, MLflow and MinIO on loopback.", file=sys.stderr)
    stack.up(usual_ports=True)
    variables = stack.environment | {"RAY_API_SERVER_ADDRESS": stack.url("jobs")}
    lines = [f"export {key}={shlex.quote(value)}\n" for key, value in variables.items()]
    # Those would send the stack's requests elsewhere, or spoil their signatures.
    lines += ["unset AWS_ENDPOINT_URL_S3 AWS_PROFILE AWS_REGION AWS_SESSION_TOKEN\n"]
    (FOLDER / "env").touch(mode=0o600)
    (FOLDER / "env").write_text("".join(lines))
    print(f"""
Ray     {stack.url("jobs")}  (a head, and {len(NODES)} nodes of {CPUS_PER_NODE} CPUs)
MLflow  {stack.url("mlflow")}
MinIO   {stack.url("minio")}  (s3://{BUCKET})
Logs    {FOLDER}/*/log

Try:
  source .venv/bin/activate
  source {FOLDER}/env
  python demo/prepare.py s3://{BUCKET}/census/data
  tabtransformer submit demo/census-s3.yaml --address {stack.url("jobs")} --stage pretrain
  tabtransformer schedule demo/census-s3.yaml --address {stack.url("jobs")}

`make stack-down` ends the servers, and keeps the bucket and the models.""")


def down(stack: Stack) -> None:
    ended = stack.down()
    print(f"Ended {', '.join(ended)}." if ended else "The stack is not running.")


def install(stack: Stack) -> None:
    programs.minio()
    programs.postgresql()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    actions = {"up": up, "down": down, "install": install}
    parser.add_argument("action", choices=actions)
    try:
        actions[parser.parse_args().action](Stack(FOLDER))
    except UserError as error:
        sys.exit(f"Error: {error}\n`make stack-down` ends the servers that did start.")
