import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
from typer.testing import CliRunner

import etude
from etude.cli import app
from etude.core.errors import EtudeError
from etude.inference.remote.routes import LARGEST_BODY, ROUTES
from etude.runs import checkpoints
from tests import tiny
from tests.servers import served

TOKEN = "a-long-token"
QUESTION = {"prompt": [0, 5], "max_tokens": 4, "seed": 1}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return tmp_path_factory.mktemp("run")


@pytest.fixture(scope="module")
def client(model, run):
    headers = {"Authorization": f"Bearer {TOKEN}"}
    with (
        served(model(), run, TOKEN) as server,
        httpx2.Client(base_url=server.address, headers=headers, trust_env=False, timeout=60) as client,
    ):
        yield client


def attempts(run):
    return [json.loads(line) for file in sorted(run.path.glob("rollouts/*")) for line in file.read_text().splitlines()]


def outcomes(run):
    return [(each.get("draw"), each["problem"], each["sample"], each["completion"]) for each in attempts(run)]


def killing(recipe, victim, after):
    """Has the recipe's verifier kill a server at its nth verdict, while other completions are under way."""
    (recipe.parent / "killer.py").write_text(
        "import os\n"
        "def vowels(completion, row):\n"
        # A byte a call. Verifiers run in several processes, and each would reach a count of its own and kill again.
        "    with open(__file__ + '.calls', 'ab', buffering=0) as calls:\n"
        "        calls.write(b'.')\n"
        f"        if calls.tell() == {after + 1}: os.kill({victim.process.pid}, 9)\n"
        "    return completion.count('a') / 2\n"
    )
    return {"task.verifier": f"{recipe.parent}/killer.py:vowels"}


def test_a_server_killed_mid_run_loses_no_problem(recipe, model, tmp_path):
    alone = etude.train(recipe, out=tmp_path / "alone", quiet=True)
    out, slow = tmp_path / "run", {"sampler_batch": 1}
    with served(model(), out, **slow) as victim, served(model(), out, **slow) as survivor:
        servers = {"addresses": [victim.address, survivor.address], "retries": 1}
        run = etude.train(recipe, out=out, quiet=True, servers=servers, **killing(recipe, victim, after=7 + 16))
        assert victim.process.exitcode == -9
    assert outcomes(run) == outcomes(alone)


def test_when_the_last_server_dies_the_run_resumes_on_another(recipe, model, tmp_path):
    out, settings = tmp_path / "run", {"max_lag": 1, "update_in_flight": True, "checkpoint_every": 50, "eval": False}
    with served(model(), out) as first:
        settings |= killing(recipe, first, after=40)
        with pytest.raises(EtudeError, match="No server is left"):
            etude.train(recipe, out=out, quiet=True, servers={"addresses": first.address, "retries": 0}, **settings)
    assert list(out.glob("checkpoints/step-*"))
    with served(model(), out) as second:
        run = etude.train(recipe, out=out, quiet=True, servers={"addresses": second.address}, **settings)
    drawn = sorted((each["draw"], each["sample"]) for each in attempts(run))
    assert drawn == [(draw, sample) for draw in range(12) for sample in range(8)]


def test_a_server_without_a_model_follows_a_diffusion_run_through_its_stages(tmp_path):
    settings = {"steps": 2, "prompts_per_step": 2, "group_size": 2, "eval.problems": 3, "stages.sft.steps": 2}
    settings |= {"model.scratch": {"width": 16, "layers": 1, "heads": 2}, "model.dtype": "float32", "model.context": 70}
    settings |= {
        "task.generate.train": 20,
        "blocks": {"name": "r1", "sizes": [18, 36], "prototypes": True},
        "quiet": True,
    }
    alone = etude.train("quickstart-diffusion", out=tmp_path / "alone", **settings)
    with served(None, tmp_path / "run") as server:
        run = etude.train(
            "quickstart-diffusion", out=tmp_path / "run", servers={"addresses": server.address}, **settings
        )
    assert outcomes(run) == outcomes(alone)


def test_the_trainer_sends_the_token_and_never_stores_it(recipe, run, client, monkeypatch):
    settings = {"out": run / "out", "quiet": True, "steps": 1, "servers": {"addresses": str(client.base_url)}}
    with pytest.raises(EtudeError, match="Set ETUDE_SERVER_TOKEN"):
        etude.train(recipe, **settings)
    monkeypatch.setenv("ETUDE_SERVER_TOKEN", TOKEN)
    assert len(etude.train(recipe, **settings).metrics) == 1
    assert not any(TOKEN.encode() in file.read_bytes() for file in run.rglob("*") if file.is_file())


def test_every_route_but_health_needs_the_token(client):
    for method, path in ROUTES:
        for header in ("", "Bearer wrong", TOKEN):
            status = client.request(method, path, headers={"Authorization": header}).status_code
            assert status == (200 if path == "/health" else 401)
    assert client.post("/pause", headers={"Origin": "http://localhost"}).status_code == 403


@pytest.mark.parametrize("host", ["0.0.0.0", "::", ""])
def test_an_address_beyond_loopback_is_refused_without_a_token(monkeypatch, tmp_path, host):
    monkeypatch.delenv("ETUDE_SERVER_TOKEN", raising=False)
    monkeypatch.setattr("etude.inference.serving._listen", lambda *_: pytest.fail("it was about to listen"))
    result = CliRunner().invoke(app, ["serve", "model.device=cpu", "--run", str(tmp_path), "--host", host])
    assert result.exit_code == 2
    assert "ETUDE_SERVER_TOKEN" in result.stderr


def test_weights_are_loaded_only_from_the_run(client, run, model, tmp_path):
    outside = shutil.copytree(model(), tmp_path / "outside")
    (run / "link").symlink_to(outside)
    tiny.policy(model()).save(run / "adapter")
    checkpoints.set_base(run / "adapter", str(outside))
    (run / "empty").mkdir()
    before = client.post("/v1/completions", json=QUESTION).json()
    refusals = {outside: 403, run / "link": 403, run / "..": 403, run / "adapter": 403, run / "empty": 400}
    for path, status in refusals.items():
        reload = {"method": "reload_weights", "kwargs": {"weights_path": str(path)}}
        assert client.post("/collective_rpc", json=reload).status_code == status
        adapter = {"lora_name": "new", "lora_path": str(path)}
        assert client.post("/v1/load_lora_adapter", json=adapter).status_code == status
    assert client.post("/collective_rpc", json={"method": "shutdown", "kwargs": {}}).status_code == 400
    assert client.post("/v1/completions", json=QUESTION).json() == before


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"prompt": "text"}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [tiny.VOCABULARY]}, "Token ids"),
        ({"max_tokens": 255}, "context"),
        ({"temperature": -1}, "temperature"),
        ({"n": 2}, "n: Extra"),
        ({"stop_token_ids": [9]}, "stop_token_ids"),
        ({"etude": {"decoding": {"steps": 2}}}, "diffusion"),
        ({"etude": {"request": {"plan": "big"}}}, "plan"),
    ],
)
def test_a_faulty_request_is_refused_by_name(client, change, cause):
    response = client.post("/v1/completions", json=QUESTION | change)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


def test_bodies_that_are_too_deep_or_too_large_are_refused(client):
    assert client.post("/v1/completions", content="[" * 10**5).status_code == 400
    assert client.post("/v1/completions", content=b" " * (LARGEST_BODY + 1)).status_code == 413


def test_a_paused_server_holds_requests_or_turns_them_away(client):
    client.post("/pause?mode=keep")
    with ThreadPoolExecutor() as threads:
        held = threads.submit(client.post, "/v1/completions", json=QUESTION)
        time.sleep(0.3)
        assert client.get("/is_paused").json() == {"is_paused": True}
        assert not held.done()
        client.post("/resume")
        assert held.result().status_code == 200
    for mode in ("wait", "abort"):
        client.post(f"/pause?mode={mode}")
        assert client.post("/v1/completions", json=QUESTION).status_code == 503
        client.post("/resume")
