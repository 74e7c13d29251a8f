"""The manual against the product. What a CPU can do is run, with a tiny model for one step. The rest is validated."""

import re
import shlex
import tomllib
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from etude.cli import app
from etude.config.overrides import override
from etude.config.recipes import parse_overrides, read_recipe, shipped_recipes
from etude.core.settings import Settings
from etude.evaluation import resolving
from etude.evaluation import running as evaluation
from etude.sweep.cell import fault_in
from etude.sweep.grid import read_grid
from etude.tasks.task import Task
from etude.training import trainer
from etude.training.recipe import Recipe

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"
EXAMPLES = sorted(ROOT.glob("examples/*.py"))
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ANY_RECIPE = {"model": {"name": SMALL_MODEL}, "task": {"name": "arithmetic"}}
MOST = {"steps": 1, "prompts_per_step": 2, "group_size": 2, "samples": 2, "problems": 2, "max_tokens": 36}
MOST |= {"train_size": 4, "test_size": 2, "train": 4, "test": 2, "width": 16, "layers": 1, "heads": 2}
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)

# Other pages' commands need large models, servers, containers or a cluster.
RUN = {"tutorial", "curricula", "data", "diffusion", "evaluation", "extending", "report", "runs"}
RUN |= {example.stem for example in EXAMPLES}
NOT_RUN = re.compile(
    r"gsm8k|suite|countdown|block-r1|wandb|http:|runs/mine|task\.(mcp|url|taskset)=|^sweep|^blocks|diffusion_agent"
)
"""These would reach the hub, a service or a server, need the reader's own results, or have tests of their own."""


def label(page):
    return str(page.relative_to(ROOT))


pages = pytest.mark.parametrize("page", PAGES, ids=label)


def blocks(page, *languages):
    return [code for language, code in FENCE.findall(page.read_text()) if language in languages]


def prose(page):
    return FENCE.sub("", page.read_text())


def commands(script):
    """The arguments of each call of etude in some lines of shell."""
    script = re.sub(r"\\+\n", "", script)
    for name, value in re.findall(r'^(\w+)="(.*)"$', script, re.MULTILINE):
        script = script.replace(f"${name}", value)
    calls = re.findall(r"(?:^|\$\(|-m )etude (.*?)(?:\)\"| &)?$", script, re.MULTILINE)
    return [shlex.split(call, comments=True) for call in calls]


def descend(words):
    """The command that the first words name, and the rest."""
    command = typer.main.get_command(app)
    while words and hasattr(command, "commands") and not words[0].startswith("-"):
        command, words = command.commands[words[0]], words[1:]
    return command, words


def check_options(words):
    command, rest = descend(words)
    known = {"--help", *(name for parameter in command.params for name in parameter.opts)}
    assert {word for word in rest if word.startswith("--")} <= known, words


def validate(words):
    """Parses a command and resolves its settings, with no model, rows or network."""
    check_options(words)
    command, rest = descend(words)
    if hasattr(command, "commands"):
        return
    given = command.make_context(command.name, rest).params
    changes = parse_overrides(given.get("overrides") or given.get("settings") or ())
    match words[0]:
        case "train":
            recipe = ANY_RECIPE if given["recipe"] == "RECIPE" else read_recipe(given["recipe"])
            Recipe.resolve(override(recipe, changes))
        case "eval":
            own = {"task.name": "custom"} if given["model"].startswith("runs/") else {}
            resolving.resolve(SMALL_MODEL, None, own | changes)
        case "sweep":
            validate_grid(given["name"], changes, given["only"] or ())
        case "swe":
            Task.parse(override({"name": "r2e_gym"}, changes))


def validate_grid(sweep, changes=None, only=()):
    jobs = read_grid(sweep, changes or {}).select(only, [])
    assert [fault_in(jobs[0]), fault_in(jobs[-1])] == [None, None]


def run(words, stdin=None):
    result = CliRunner().invoke(app, words, input=stdin, catch_exceptions=False)
    assert result.exit_code == 0, f"etude {shlex.join(words)}\n{result.output}"
    return result.stdout


def shortened(value, key=None):
    """The same settings, with every size held to `MOST`."""
    match value:
        case Settings():
            changes = {name: short for name, own in value if (short := shortened(own, name)) != own}
            return value.model_copy(update=changes)
        case dict():
            return {name: shortened(own) for name, own in value.items()}
        case int() if key in MOST:
            return min(value, MOST[key])
    return value


def briefly(work):
    return lambda settings, *rest, **options: work(shortened(settings), *rest, **options)


@pytest.fixture
def desk(model, tmp_path, monkeypatch):
    """A reader's working folder. A folder comes before a hub id, so the small model's name opens a tiny one."""
    monkeypatch.chdir(tmp_path)
    for name in (SMALL_MODEL, "MODEL"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).symlink_to(model())
    Path("examples").symlink_to(ROOT / "examples")
    write_rows, reward = blocks(TUTORIAL, "python")
    exec(write_rows, {})
    Path("reward.py").write_text(reward)
    Path("sums.toml").write_text(blocks(TUTORIAL, "toml")[0])
    Path("grid.toml").write_text(blocks(ROOT / "docs/guides/evaluation.md", "toml")[0])
    monkeypatch.setattr(trainer, "train", briefly(trainer.train))
    monkeypatch.setattr(evaluation, "run_evaluation", briefly(evaluation.run_evaluation))


@pytest.mark.parametrize("page", PAGES + EXAMPLES, ids=label)
def test_commands_and_python_examples_work(page, desk):
    script = page.read_text().split('"""')[1] if page in EXAMPLES else "\n".join(blocks(page, "sh"))
    if page.stem in {"evaluation", "report"}:
        run(["train", "quickstart"])
    for words in commands(script):
        if page.stem in RUN and not NOT_RUN.search(" ".join(words)):
            run(words)
        else:
            validate(words)
    for code in blocks(page, "python"):
        exec(compile(code, page.name, "exec"), {})


@pages
def test_recipes_are_valid(page, desk):
    for text in blocks(page, "toml"):
        table = tomllib.loads(text)
        Path("page.toml").write_text(text)
        if "grid" in table:
            validate_grid("page.toml")
        elif "tasks" in table:
            resolving.resolve(SMALL_MODEL, "page.toml", {})
        else:
            Recipe.resolve(ANY_RECIPE | read_recipe("page.toml"))


def test_the_rewards_tell_right_from_wrong():
    functions = {}
    for code in [blocks(TUTORIAL, "python")[1], *blocks(ROOT / "docs/guides/rewards.md", "python")]:
        exec(code, functions)
    row = {"prompt": "What is 2 + 3?", "sum": "5", "ending": "5", "answer": "5"}
    for name in ("ends_right", "rhymes", "reward"):
        task = Task.parse({"name": "custom", "train": [row], "verifier": functions[name]})
        [problem] = task.problems("train")
        assert [task.judge(problem, text).correct for text in ("2 + 3 = 5", "2 + 3 = 6")] == [True, False]


def test_scoring_prints_what_the_manual_shows():
    [session] = blocks(ROOT / "docs/guides/data.md", "console")
    case, words, printed = re.fullmatch(r"\$ echo '(.*)' \| etude (.*)\n(.*\n)", session).groups()
    assert run(words.split(), stdin=case) == printed


@pages
def test_the_commands_recipes_and_settings_named_in_prose_exist(page):
    keys = set(re.findall(r"^(?:\||#+) `([\w.]+)", (ROOT / "docs/reference/settings.md").read_text(), re.MULTILINE))
    for span in re.findall(r"`([^`\n]+)`", prose(page)):
        if span.startswith("etude "):
            check_options(span.split()[1:])
        elif re.fullmatch(r"(quickstart|llada|buckets|mlperf-grpo)-[\w-]+", span):
            assert span in shipped_recipes()
        elif (key := re.match(r"(\w+)(\.[a-z0-9_]+)+(?==|$)", span)) and key[1] in Recipe.model_fields:
            assert key[0].removesuffix(".name") in keys


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Each local link's file and anchor."""
    targets = re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(page))
    return [((page.parent / file).resolve() if file else page, anchor) for file, anchor in targets]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=label)
def test_links_resolve(page):
    assert [link for link in links(page) if not link[0].exists() or (link[1] and link[1] not in anchors(link[0]))] == []


def test_the_readme_leads_to_every_page():
    assert set(PAGES[1:]) <= {file for file, _ in links(PAGES[0])}
