"""`etude swe prepare` with real engines, from a registry on the loopback."""

import gzip
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.builders.swe.test_prepare import digest, etude
from tests.envs.swe.hub import hub_row, write_lines
from tests.integration.engines import engine
from tests.sandbox.fixtures import bubblewrap  # noqa: F401
from tests.sandbox.images import ROW, images  # noqa: F401


@pytest.fixture(scope="module")
def registry(images, tmp_path_factory):  # noqa: F811
    """Serves the toy image on the loopback, under the tags in its `tags`."""
    layer = Path(shutil.make_archive(tmp_path_factory.mktemp("layer") / "l", "tar", images / ROW["instance_id"]))
    blobs, kind = {}, "application/vnd.oci.image"

    def blob(data, media):
        blobs[name := f"sha256:{digest(data)}"] = data
        return {"mediaType": f"{kind}.{media}", "digest": name, "size": len(data)}

    rootfs = {"type": "layers", "diff_ids": [f"sha256:{digest(layer.read_bytes())}"]}
    config = blob(
        json.dumps({"architecture": "amd64", "os": "linux", "config": {}, "rootfs": rootfs}).encode(), "config.v1+json"
    )
    layers = [blob(gzip.compress(layer.read_bytes(), 0), "layer.v1.tar+gzip")]
    manifest = {"schemaVersion": 2, "mediaType": f"{kind}.manifest.v1+json", "config": config, "layers": layers}
    own = blob(json.dumps(manifest).encode(), "manifest.v1+json")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.rpartition("/")[2]
            data = blobs.get(own["digest"] if name in server.tags else name, None if name else b"{}")
            self.send_response(404 if data is None else 200)
            self.send_header("Content-Type", own["mediaType"])
            self.send_header("Content-Length", str(len(data or b"")))
            self.send_header("Docker-Content-Digest", f"sha256:{digest(data or b'')}")
            self.end_headers()
            self.wfile.write(data if data and self.command == "GET" else b"")

        do_HEAD = do_GET  # noqa: N815

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.mark.usefixtures("bubblewrap")
@pytest.mark.parametrize(
    ("backend", "puller"),
    [("bubblewrap", "podman"), ("podman", "podman"), ("bubblewrap", "apptainer"), ("apptainer", "apptainer")],
)
def test_images_are_pulled_converted_resumed_and_verified(backend, puller, request, tmp_path_factory, monkeypatch):
    program = request.getfixturevalue("program")
    program(puller)
    registry, folder = request.getfixturevalue("registry"), tmp_path_factory.mktemp("p")
    address, out = f"127.0.0.1:{registry.server_address[1]}", folder / "out"
    (folder / "registries.conf").write_text(f'[[registry]]\nlocation = "{address}"\ninsecure = true\n')
    monkeypatch.setenv("CONTAINERS_REGISTRIES_CONF", str(folder / "registries.conf"))
    monkeypatch.setenv("APPTAINER_NO_HTTPS", "true")
    rows = write_lines(folder / "rows.jsonl", [hub_row(1)])
    command = ["prepare", "--rows", rows, "--order", "source", "--out", out, "--registry", address]
    command += ["--pull-with", puller, f"sandbox.name={backend}"]
    with engine(program, puller, folder):
        registry.tags = []
        assert "1 of 1 images are missing" in etude(*command).stderr
        registry.tags = [f"{1:040x}"]
        assert etude(*command).stderr.endswith(": pulled\n")
        assert etude(*command).stderr.endswith(": already there\n")
        if backend == "podman":
            assert etude(*command, "--verify").stderr.endswith(": verified\n")
        else:
            [image] = (out / "images").iterdir()
            (image / "testbed/calc.py" if image.is_dir() else image).write_text("damaged")
            assert etude(*command, "--verify").stderr.endswith("pulled again\n")
        if backend == "bubblewrap":
            assert etude("check", out).stdout.endswith("1 of 1 tasks are sound.\n")
