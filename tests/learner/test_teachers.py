import asyncio
import functools
import itertools
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route
from transformers import AutoModelForCausalLM

import etude
from benchmarks.fit_models import write_model
from etude import EtudeError
from etude.core.decoding import Decoding
from etude.core.views import MASK, View
from etude.inference.remote.routes import application
from etude.inference.remote.scoring import ScoreRequest, score_body
from etude.inference.remote.worker import Worker
from etude.learner.learner import Learner
from etude.learner.optimizer import OptimizerSettings
from etude.learner.teachers import find_teacher
from etude.models.settings import InferenceSettings
from etude.objectives.objective import Objective
from etude.objectives.teacher import Teacher
from etude.objectives.terms import Loss, Term
from etude.tasks.task import Task
from etude.training.memory import GIB, Hardware
from etude.training.planning import TooLargeError, plan_memory
from etude.training.recipe import Recipe
from tests import tiny
from tests.learner.test_learner import gradient, sampled_groups
from tests.outcomes import outcome
from tests.servers import served_app

CHECKPOINTS = Path(__file__).parents[1] / "fixtures/checkpoints"
PROMPT, TEMPERATURE = (4, 3), 0.7
DECODING = Decoding(temperature=TEMPERATURE)


def learnt(student, teacher, objective, groups, chances=None):
    """The metrics and the gradient, with each rollout's term weighted by its chance."""
    objective = Objective.parse(objective)
    [terms] = objective.updates(objective.credit(groups, DECODING), DECODING, np.random.default_rng(0))

    def weighted(term, chance):
        return Term(term.views, lambda scores: Loss(chance * (own := term.loss(scores)).total, chance * own.count))

    learner = Learner(student, OptimizerSettings(max_grad_norm=None), None, teacher=teacher.score)
    return learner.learn([list(map(weighted, terms, chances)) if chances else terms], rate=0), gradient(learner)


def test_the_mean_gradient_is_that_of_the_enumerated_reverse_kl(tmp_path):
    name = tiny.save_model(tmp_path / "student", vocab_size=5)
    student, teacher = tiny.policy(name, lora=False), tiny.nudge(tiny.policy(name, lora=False), 0.2)
    teacher.save(tmp_path / "teacher")
    plain, wise = map(AutoModelForCausalLM.from_pretrained, (name, tmp_path / "teacher"))

    def table(model):
        """[first token, position, vocabulary], by transformers alone."""
        logits = model(torch.tensor([[*PROMPT, first] for first in range(5)])).logits[:, -2:]
        return (logits / TEMPERATURE).log_softmax(-1)

    ours, theirs = table(plain), table(wise).detach()
    first = ours[0, 0].exp().detach()
    divergence = (first @ (ours.exp() * (ours - theirs)).sum(-1)).mean()
    expected = torch.cat([own.flatten() for own in torch.autograd.grad(divergence, list(plain.parameters()))])

    answers = list(itertools.product(range(5), repeat=2))
    chances = [(first[one] * ours[one, 1, two].exp()).item() for one, two in answers]
    group = tiny.group([tiny.rollout(sum(tokens), tokens, PROMPT) for tokens in answers])
    metrics, actual = learnt(student, teacher, {"name": "distil", "teacher": name}, [group], chances)
    assert metrics["loss"] == pytest.approx(divergence.item(), rel=1e-4)
    assert divergence > 0.1
    assert (actual - expected).norm() < 1e-4 * expected.norm()


def test_a_teacher_adds_to_a_reward_by_its_weight(model):
    student, teacher = tiny.policy(model()), tiny.policy(model("qwen3"))
    groups = sampled_groups(student)
    rewarded, taught, both = (
        learnt(student, teacher, objective, groups)[1]
        for objective in (
            "cispo",
            {"name": "distil", "teacher": "any"},
            {"name": "cispo", "teacher": {"name": "any", "weight": 0.3}},
        )
    )
    assert min(rewarded.norm(), taught.norm()) > 0.01
    torch.testing.assert_close(both, rewarded + 0.3 * taught, atol=1e-5, rtol=1e-4)


def etude_serve(name, token=None):
    worker = Worker(None, 1)
    asyncio.run(worker.hold(lambda: tiny.policy(name, lora=False), "wise"))
    return served_app(application(worker, token))


def like_vllm(name):
    """The three routes, in the shapes of vLLM's `CompletionResponse`, `ModelCard` and `DetokenizeResponse`."""
    model = AutoModelForCausalLM.from_pretrained(name)

    async def respond(request):
        if request.method == "GET":
            return JSONResponse({"data": [{"id": "wise", "max_model_len": 256, "parent": None}]})
        body = await request.json()
        if request.url.path == "/detokenize":
            return JSONResponse({"prompt": tiny.tokenizer().decode(body["tokens"])})
        assert (body["model"], body["prompt_logprobs"], body["max_tokens"]) == ("wise", 0, 1)
        first, *rest = body["prompt"]
        logprobs = tiny.plain_logprobs(model, [first], rest).tolist()
        entries = [{token: {"logprob": own, "rank": 1}} for token, own in zip(rest, logprobs, strict=True)]
        return JSONResponse({"choices": [{"prompt_logprobs": [None, *entries]}]})

    return served_app(Starlette(routes=[Route("/{path:path}", respond, methods=["GET", "POST"])]))


def found(student, temperature=1.0, context=None, **teacher):
    settings = InferenceSettings(name=str(student), device="cpu", dtype="float32", context=context)
    return find_teacher(Teacher.parse(teacher), str(teacher.get("name", "")), settings, temperature)


def test_vllm_scores_as_a_local_teacher_does(model):
    views = [tiny.view((4, 5, 6), (7, 8)), View((9,), (10, 11, 12, 13), (0, 2), (10, 12))]
    expected = found(model(), name=model("qwen3")).load(None, print)(views)
    with like_vllm(model("qwen3")) as url:
        actual = found(model(), context=255, url=f"{url}/v1").load(None, print)(views)
        for changes, cause in (({}, "model.context=255"), ({"temperature": 0.7}, "temperature 1")):
            with pytest.raises(EtudeError, match=cause):
                found(model(), url=url, **changes)
    torch.testing.assert_close([own.logprobs for own in actual], [own.logprobs.detach() for own in expected])


def test_a_student_nears_its_teacher_alike_when_resumed_or_served(model, tmp_path, monkeypatch):
    check_distillation("llada", model, tmp_path, monkeypatch)


def check_distillation(family, model, tmp_path, monkeypatch):
    """tests/integration runs it for other families."""
    student = model() if family == "llama" else str(CHECKPOINTS / family)
    wise = tiny.nudge(tiny.policy(student, lora=False), 0.1)
    wise.save(tmp_path / "teacher")
    sampling = {"max_tokens": 4, "temperature": 0.8} | ({"top_k": 20} if family == "llama" else {"steps": 2})
    settings = {"model": {"name": student, "device": "cpu", "dtype": "float32", "lora": False}, "sampling": sampling}
    settings |= {"rows": [{"prompt": "one"}], "task.verifier": False, "quiet": True}
    settings |= {"prompts_per_step": 1, "group_size": 8, "optimizer.lr": 3e-3, "objective": "distil"}

    def train(out, steps, **teacher):
        return etude.train(out=tmp_path / out, steps=steps, **settings, **{"objective.teacher": teacher})

    local = functools.partial(train, name=str(tmp_path / "teacher"))
    metrics = local("unbroken", 8).metrics
    gaps = [step["teacher_kl"] for step in metrics]
    assert sum(gaps[-3:]) < sum(gaps[:3])
    assert metrics[0]["no_signal"] == 0
    local("resumed", 6)
    local("resumed", 8)
    assert outcome(tmp_path / "resumed") == outcome(tmp_path / "unbroken")

    monkeypatch.setenv("WISE_TOKEN", "made-up")
    with etude_serve(str(tmp_path / "teacher"), "made-up") as url:
        served = train("served", 2, url=url, key_variable="WISE_TOKEN").metrics
    assert [step["teacher_kl"] for step in served] == pytest.approx(gaps[:2], rel=1e-3)

    tiny.nudge(wise).save(tmp_path / "teacher")
    with pytest.raises(EtudeError, match="the teacher changed"):
        local("resumed", 9)


def test_a_teacher_with_another_tokenizer_or_of_another_kind_is_refused_by_name(model, tmp_path):
    other = shutil.copytree(model(), tmp_path / "other")
    saved = json.loads((other / "tokenizer.json").read_text())
    ids = saved["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (other / "tokenizer.json").write_text(json.dumps(saved))
    with pytest.raises(EtudeError, match=f"{other} has another tokenizer.* id 4 is 'a'"):
        found(model(), name=other)
    with etude_serve(str(other)) as url, pytest.raises(EtudeError, match=f"wise at {url} has another tokenizer"):
        found(model(), url=url)
    with pytest.raises(EtudeError, match="sdar is a block-causal diffusion model, and the student a bidirectional"):
        found(CHECKPOINTS / "llada", name=CHECKPOINTS / "sdar")


@pytest.mark.parametrize(
    "changes", [{"tokens": (7, 999)}, {"tokens": (7, MASK)}, {"positions": (0, 2)}, {"prompt": (4,) * 255}]
)
def test_a_server_refuses_a_view_that_it_cannot_score(model, changes):
    request = ScoreRequest.model_validate(score_body([replace(tiny.view((4,), (7, 8)), **changes)]))
    with pytest.raises(EtudeError):
        request.logprobs(tiny.policy(model(), lora=False))


@pytest.mark.parametrize(
    ("objective", "cause"),
    [
        ({"name": "distil"}, "Set objective.teacher"),
        ({"name": "sft", "teacher": "any"}, "takes no teacher"),
        ({"name": "distil", "teacher": {"name": "any", "url": "http://127.0.0.1"}}, "either a name"),
        ({"name": "distil", "teacher": {"url": "http://127.0.0.1", "quantise": True}}, "quantise would do nothing"),
    ],
)
def test_clashing_settings_are_refused(objective, cause):
    with pytest.raises(EtudeError, match=cause):
        Objective.parse(objective)


def test_prompts_without_answers_serve_only_for_distillation():
    task = {"name": "custom", "train": [{"prompt": f"say {number}"} for number in range(20)]}
    with pytest.raises(EtudeError, match=r"without answers, set task\.verifier=false"):
        Task.parse(task).problems("train")
    table = {"model": "any", "task": task | {"verifier": False}, "objective": {"name": "distil", "teacher": "any"}}
    problems = Recipe.resolve(table).task.problems("train")
    assert [problem.prompt for problem in problems] == [row["prompt"] for row in task["train"]]
    mix = {"name": "mix", "tasks": {"chat": table["task"], "sums": "arithmetic"}}
    for changes in ({"objective": "grpo"}, {"objective": "grpo", "task": mix}, {"curriculum": "posterior"}):
        with pytest.raises(EtudeError, match=r"task\.verifier is false"):
            Recipe.resolve(table | changes)


def test_the_memory_plan_counts_a_local_teacher(model, tmp_path):
    def plan(gib, **teacher):
        table = {"task": "arithmetic", "model": model(), "objective": {"name": "distil", "teacher": teacher}}
        return plan_memory(Recipe.resolve(table), Hardware("gpu", gib * GIB, 1, 2))

    name = write_model(tmp_path, "Qwen3-8B")
    assert plan(80, name=name).estimate.resting()["teacher"] == pytest.approx(2 * 8.19e9, rel=0.01)
    assert plan(14, url="http://127.0.0.1").peak < 2 * GIB
    with pytest.raises(TooLargeError, match=r"objective\.teacher\.quantise=true; the teacher on a server"):
        plan(14, name=name)
