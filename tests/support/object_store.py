"""A real S3-compatible server on loopback, and an HTTP proxy through which the sandbox's pods reach it."""

import http.client
import json
import secrets
import signal
import socket
import socketserver
import subprocess
import sys
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from threading import Thread
from urllib.parse import urlsplit

import httpx

from sandbox import namespaces
from sandbox.layout import LOOPBACK, NODE_ADDRESS
from sandbox.relay import relay
from sandbox.system import free_ports, wait_until
from tests.support.programs import from_conda

BUCKET = "code"
_PORTS = ("s3.port", "s3.port.grpc", "master.port", "master.port.grpc", "volume.port", "volume.port.grpc")
_PORTS += ("filer.port", "filer.port.grpc")


@dataclass(frozen=True)
class ObjectStore:
    port: int
    key_id: str
    secret_key: str

    @property
    def endpoint(self):
        return f"http://{LOOPBACK}:{self.port}"

    def connection(self, **changes):
        """The value of an ``AIRFLOW_CONN_*`` variable."""
        signing = {"signature_version": "s3v4", "retries": {"max_attempts": 1}}
        extra = {"endpoint_url": self.endpoint, "region_name": "us-east-1", "config_kwargs": signing}
        login = {"login": self.key_id, "password": self.secret_key}
        return json.dumps({"conn_type": "aws", "extra": extra} | login | changes)

    def client(self):
        import boto3

        login = {"aws_access_key_id": self.key_id, "aws_secret_access_key": self.secret_key}
        return boto3.client("s3", endpoint_url=self.endpoint, region_name="us-east-1", **login)

    def expired_link(self, key):
        link = self.client().generate_presigned_url("get_object", {"Bucket": BUCKET, "Key": key}, ExpiresIn=1)
        wait_until(lambda: httpx.get(link, trust_env=False).status_code == 403, "the link to expire")
        return link

    def keys(self, folder):
        listed = self.client().list_objects_v2(Bucket=BUCKET, Prefix=folder)
        return [each["Key"] for each in listed.get("Contents", ())]


@contextmanager
def seaweedfs(folder):
    """Yields an `ObjectStore` with one empty bucket. It checks every request's signature."""
    ports = dict(zip(_PORTS, free_ports(len(_PORTS)), strict=True))
    store = ObjectStore(ports["s3.port"], secrets.token_hex(10), secrets.token_hex(20))
    login = {"accessKey": store.key_id, "secretKey": store.secret_key}
    identity = {"name": "airflow", "credentials": [login], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    command = [
        *(from_conda("seaweedfs=4.18") / "weed", "server", "-dir=.", "-s3", "-s3.config=s3.json"),
        *(f"-{name}={LOOPBACK}" for name in ("ip", "ip.bind", "s3.ip.bind")),
        *(f"-{name}={port}" for name, port in ports.items()),
        *("-s3.port.iceberg=0", "-master.telemetry=false", "-master.peers=none"),
        *("-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"),
        *("-master.volumeSizeLimitMB=1000", "-volume.max=20", "-volume.minFreeSpace=10MiB"),
    ]
    with (
        (folder / "log").open("wb") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as weed,
    ):
        try:
            wait_until(lambda: _listens(store.port), f"SeaweedFS, whose log is in {folder}")
            store.client().create_bucket(Bucket=BUCKET)
            yield store
        finally:
            weed.send_signal(signal.SIGKILL)


def _listens(port):
    with suppress(OSError), socket.create_connection((LOOPBACK, port)):
        return True
    return False


@dataclass
class PodProxy:
    variables: dict = field(default_factory=dict)
    """The ``env_vars`` with which pods use it."""
    faults: list = field(default_factory=list)
    """What the next requests get in place of an answer: a status, or "cut" for half of the body."""


@contextmanager
def proxy_for_pods(store, folder):
    """Yields a `PodProxy`, which leads only to this store."""
    proxy = PodProxy()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            fault = proxy.faults.pop(0) if proxy.faults else None
            if isinstance(fault, int):
                self.send_error(fault)
                return
            url = urlsplit(self.path)
            with closing(http.client.HTTPConnection(LOOPBACK, store.port)) as connection:
                connection.request("GET", f"{url.path}?{url.query}", headers=dict(self.headers))
                answer = connection.getresponse()
                body = answer.read()
            self.send_response(answer.status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

        def log_message(self, *_):
            pass

    path = str(folder / "proxy.sock")
    inside = namespaces.command_inside(sys.executable, "-m", __name__, path)
    with (
        socketserver.ThreadingUnixStreamServer(path, Handler) as server,
        subprocess.Popen(inside, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as bridge,
    ):
        Thread(target=server.serve_forever, daemon=True).start()
        proxy.variables["http_proxy"] = f"http://{NODE_ADDRESS}:{int(bridge.stdout.readline())}"
        try:
            yield proxy
        finally:
            server.shutdown()


def _bridge(path):
    """In the sandbox's network: print a port, and join it to the proxy until standard input ends."""

    def connect():
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(path)
        return connection

    listener = socket.create_server((NODE_ADDRESS, 0))
    relay(listener, connect)
    print(listener.getsockname()[1], flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    _bridge(sys.argv[1])
