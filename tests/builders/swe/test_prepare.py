import gzip
import hashlib
import json
import shutil
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from typer.testing import CliRunner

from etude.builders.swe.prepare import PASS_RATES
from etude.cli import app
from etude.curricula.named.orders import StagedOrder
from etude.envs.swe.rows import compact
from tests.envs.swe.hub import hub_row, pillow_id, write_lines
from tests.sandbox.fixtures import bubblewrap  # noqa: F401
from tests.sandbox.images import ROW, images, private_podman, require  # noqa: F401


def etude(*arguments):
    return CliRunner().invoke(app, ["swe", *map(str, arguments)])


def digest(data):
    return hashlib.sha256(data).hexdigest()


def test_rows_and_ids_become_ordered_files_with_checksums(tmp_path):
    source = [hub_row(number, "pillow" if number % 3 == 0 else "numpy") for number in range(40)]
    rows = write_lines(tmp_path / "rows.jsonl", source)
    held_out = write_lines(tmp_path / "ids.txt", [pillow_id(3), pillow_id(0)])
    command = ["prepare", "--rows", rows, "--test-ids", held_out, "--no-images", "--out", out := tmp_path / "out"]
    assert etude(*command).stdout.startswith(f"{out} holds 38 training and 2 validation tasks")

    kept = [compact(row) for number, row in enumerate(source) if number not in (0, 3)]
    order = StagedOrder(pass_rates=PASS_RATES, lines_column="num_non_test_lines").order(kept)
    assert order != sorted(order)
    assert list(map(json.loads, (out / "train.jsonl").read_text().splitlines())) == [kept[place] for place in order]
    sums = {name: digest((out / name).read_bytes()) for name in ("train.jsonl", "validation.jsonl")}
    assert json.loads((out / "checksums.json").read_text()) == sums

    assert etude(*command).exit_code == 0
    assert "could share tasks" in etude(*command[:3], *command[5:]).stderr
    assert digest((out / "train.jsonl").read_bytes()) == sums["train.jsonl"]
    (out / "train.jsonl").write_text("my own")
    assert "is not as `etude swe prepare` left it" in etude(*command).stderr
    assert (out / "train.jsonl").read_text() == "my own"


def test_the_pass_rates_are_the_benchmarks(shared):
    vectors = json.loads((shared / "vectors" / "curriculum.json").read_text())
    assert vectors["fixed_order_pass_rates"] == PASS_RATES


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
    require(puller, "--version")
    registry, folder = request.getfixturevalue("registry"), tmp_path_factory.mktemp("p")
    address, out = f"127.0.0.1:{registry.server_address[1]}", folder / "out"
    (folder / "registries.conf").write_text(f'[[registry]]\nlocation = "{address}"\ninsecure = true\n')
    monkeypatch.setenv("CONTAINERS_REGISTRIES_CONF", str(folder / "registries.conf"))
    monkeypatch.setenv("APPTAINER_NO_HTTPS", "true")
    rows = write_lines(folder / "rows.jsonl", [hub_row(1)])
    command = ["prepare", "--rows", rows, "--order", "source", "--out", out, "--registry", address]
    command += ["--pull-with", puller, f"sandbox.name={backend}"]
    with ExitStack() as stack:
        if puller == "podman":
            stack.enter_context(private_podman(folder))
            require("podman", "images")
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
