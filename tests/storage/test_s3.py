"""What Amazon's S3 does and MinIO does not, on a server of our own: regions, 503s and roles."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tabtransformer.errors import OutageError, UserError
from tabtransformer.storage import fs, locking

ASSUMED = b"""<AssumeRoleResponse><AssumeRoleResult><Credentials>
<AccessKeyId>of-the-role</AccessKeyId>
<SecretAccessKey>s</SecretAccessKey><SessionToken>t</SessionToken>
<Expiration>2100-01-01T00:00:00Z</Expiration>
</Credentials></AssumeRoleResult></AssumeRoleResponse>"""


class Service(BaseHTTPRequestHandler):
    """A bucket is named for its region. Every object is empty."""

    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        bucket, _, key = self.path[1:].partition("/")
        signed, status, body = self.headers.get("Authorization", ""), 200, b""
        if self.command == "POST":
            body = ASSUMED
        elif not signed:
            status = 403
        elif f"/{bucket}/s3/" not in signed:
            status = 301
        elif self.server.failures:
            status, self.server.failures = 503, self.server.failures - 1
        self.server.signatures += [signed] * bool(key)
        self.send_response(status)
        self.send_header("x-amz-bucket-region", bucket)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Last-Modified", self.date_time_string())
        self.send_header("ETag", '"0"')
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Service) as server:
        server.failures, server.signatures = 0, []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        (tmp_path / "config").write_text(
            "[profile base]\naws_access_key_id=of-the-user\naws_secret_access_key=s\n"
            "[profile role]\nrole_arn=arn:aws:iam::123456789012:role/r\nsource_profile=base\n"
        )
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "none"))
        monkeypatch.setenv("AWS_PROFILE", "role")
        yield server
        server.shutdown()


def test_each_bucket_gets_its_own_region_and_the_profiles_role(server):
    for region in ("eu-west-1", "us-east-1", "ap-south-1"):
        assert fs.is_file(f"s3://{region}/rows")
        with locking.hold(f"s3://{region}/lock"):
            assert f"/{region}/s3/" in server.signatures[-1]
    assert all("Credential=of-the-role/" in each for each in server.signatures)


def test_a_profile_that_does_not_exist_is_named(server, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "typo")
    with pytest.raises(UserError, match="typo"):
        fs.exists("s3://us-east-1/rows")


def test_a_lease_outlasts_13_seconds_of_503(server, monkeypatch):
    slept = []
    monkeypatch.setattr(locking, "time", type("Clock", (), {"sleep": slept.append}))
    server.failures = 8
    with locking.hold("s3://us-east-1/lock"):
        assert sum(slept) == pytest.approx(12.75)
    server.failures = 9
    with pytest.raises(OutageError), locking.hold("s3://us-east-1/lock"):
        pass
