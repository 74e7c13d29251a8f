"""Breaks training runs in the ways that machines and users do, and checks that nothing is lost.

    python benchmarks/faults.py [--kills 50] [--cases N] [--seed 0] [DRILL ...]

A fault is survived if the command ends well or with one message that names the cause, and if the same command, once
the cause is gone, goes on from the last checkpoint and leaves the very files of an unbroken run, timings aside. It
needs Linux and bubblewrap, which gives the drill a small disk of its own and has even root obey file modes.

It breaks three runs of 7 steps: autoregressive, diffusion and agent. As a control, a resume that loses Adam's moments
must fail the comparison. Three cases cannot match bit for bit. Where a tenth of rewards break, those rollouts must have
no advantage while every step still trains. A split pass must give the gradient to within 1e-4 of its norm. A run
against servers must give the same completions, and the weights to within 1e-4.
"""

import argparse
import functools
import inspect
import itertools
import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from statistics import fmean

import torch
from rig import FORK, KINDS, recipes, write_recipe
from safetensors import deserialize
from safetensors.torch import load_file

import etude
from etude.cli import app
from etude.config.overrides import override
from etude.data.paths import PLACES
from etude.inference.serving import serve
from etude.launch.processes import STORE, join_process_group
from etude.learner.learner import Learner
from etude.runs.logs import Log
from etude.sandbox import bubblewrap
from etude.training.checkpointer import UNTOUCHED, Checkpointer
from etude.training.loop import Loop

CHECKPOINT_EVERY = 2
DISK_BYTES = 2**23
PAGE = resource.getpagesize()
LOADING_NOTES = ("is_local", "local_files_only", "sizes")
PATIENCE = 300
"""Seconds after which a command counts as hung."""
PHASES = [(Loop, "_step", "step"), (Loop, "_evaluate", "evaluation"), (Checkpointer, "begin", "checkpoint")]
REWARD = """
import math, pathlib, time, zlib

def reward(completion, row):
    score = zlib.crc32(completion.encode()) / 2**32
    here = pathlib.Path(__file__).parent
    if (here / "fault").exists():
        fault, share = (here / "fault").read_text().split()
        if score < float(share) and (here / "trial/rollouts/train-000003.jsonl").exists():
            return {"raises": lambda: 1 / 0, "hangs": lambda: time.sleep(3600), "nan": lambda: math.nan}[fault]()
    return score
"""


class Command:
    """`etude train` in a process of its own, which tells when it enters and leaves each phase of its work."""

    def __init__(self, recipe, out, *settings, spare_bytes=None, variables=None, holds=()):
        """It stops itself at each of the `holds`, which are a phase and how often that has then begun."""
        self._holds, self._begun = holds, Counter()
        self._phases, telling = FORK.Pipe(duplex=False)
        self._printed = tempfile.TemporaryFile("w+")  # noqa: SIM115
        arguments = ["train", str(recipe), *settings, "--out", str(out)]
        self._process = FORK.Process(target=self._run, args=(arguments, telling, spare_bytes, variables or {}))
        self._process.start()
        telling.close()
        self.history = [("start", time.perf_counter())]

    def _run(self, arguments, telling, spare_bytes, variables):
        os.environ |= variables
        join_process_group.cache_clear()
        for descriptor in (1, 2):
            os.dup2(self._printed.fileno(), descriptor)
        for owner, method, phase in PHASES:
            setattr(owner, method, announced(getattr(owner, method), phase, functools.partial(self._tell, telling)))
        if spare_bytes:
            Learner.learn = confined(spare_bytes)(Learner.learn)
        app(arguments, prog_name="etude")

    def _tell(self, telling, phase):
        telling.send((phase, time.perf_counter()))
        self._begun[phase] += 1
        if (phase, self._begun[phase]) in self._holds:
            signal.raise_signal(signal.SIGSTOP)

    @contextmanager
    def held(self):
        """Waits for its next hold, and lets it go on afterwards."""
        event = os.waitid(os.P_PID, self._process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        assert event.si_code == os.CLD_STOPPED, f"it ended early: {self.wait().output[-600:]}"
        yield
        self.send(signal.SIGCONT)

    def reach(self, phase, times=1):
        """Waits until the phase has begun so many times, or the command has ended."""
        with suppress(EOFError):
            while sum(seen == phase for seen, _ in self.history) < times and self._phases.poll(PATIENCE):
                self.history.append(self._phases.recv())
        return self

    @property
    def is_running(self):
        return self._process.is_alive()

    def send(self, number):
        os.kill(self._process.pid, number)

    def wait(self):
        self._process.join(PATIENCE)
        has_hung = self.is_running
        self._process.kill()
        self._process.join()
        self.reach(None)
        self.status = self._process.exitcode
        with self._printed:
            self._printed.seek(0)
            self.output = self._printed.read()
        assert not has_hung, f"it hung: {self.output[-600:]}"
        return self

    def succeeds(self):
        assert self.wait().status == 0, f"status {self.status}: {self.output[-600:]}"
        return self

    def refuses(self, *words):
        message = self.wait().output.partition("error: ")[2]
        assert self.status == 2 and "Traceback" not in self.output, f"status {self.status}: {self.output[-600:]}"  # noqa: PT018
        assert all(word in message for word in words), f"the message lacks one of {words}: {message}"
        return self


class TwoRanks(Command):
    """Two processes of one job, as Slurm starts them. No launcher stops the one when the other dies."""

    def __init__(self, recipe, out, *settings, holds=()):
        self._store = tempfile.TemporaryDirectory()
        job = {"WORLD_SIZE": "2", STORE: f"{self._store.name}/store", "GLOO_SOCKET_IFNAME": "lo"}
        leader, follower = (job | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01")
        self.follower = Command(recipe, out, *settings, variables=follower)
        super().__init__(recipe, out, *settings, variables=leader, holds=holds)

    def wait(self):
        super().wait()
        self.follower.wait()
        self._store.cleanup()
        assert bool(self.status) == bool(self.follower.status), f"statuses {self.status} and {self.follower.status}"
        return self


class Server:
    """`etude serve` in a process of its own."""

    def __init__(self, model, folder):
        self._arguments, self._port = (model, folder, {"model.device": "cpu", "model.dtype": "float32"}), 0
        self.start()

    def start(self):
        addresses, telling = FORK.Pipe(duplex=False)
        options = {"host": "127.0.0.1", "port": self._port, "token": None, "announce": telling.send}
        self._process = FORK.Process(target=serve, args=self._arguments, kwargs=options, daemon=True)
        self._process.start()
        telling.close()
        self.address = addresses.recv()
        self._port = int(self.address.rpartition(":")[2])

    def freeze(self):
        os.kill(self._process.pid, signal.SIGSTOP)

    def kill(self):
        self._process.kill()
        self._process.join()


def announced(method, phase, tell):
    @contextmanager
    def within():
        tell(phase)
        try:
            yield
        finally:
            tell("between")

    async def awaited(*arguments):
        with within():
            return await method(*arguments)

    return awaited if inspect.iscoroutinefunction(method) else within()(method)


@contextmanager
def confined(spare_bytes):
    """Has the system refuse the process any more memory than this, on top of what it holds."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    held = int(Path("/proc/self/statm").read_text().split()[5]) * PAGE
    resource.setrlimit(resource.RLIMIT_DATA, (held + spare_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def results(folder):
    """Every file of a run, without its own path, timings or transformers' notes on how a tokenizer was last loaded."""

    def read(file):
        if file.name == "metrics.jsonl":
            return [{key: value for key, value in step.items() if "second" not in key} for step in Log(file)]
        if file.name in ("tokenizer_config.json", "state.json"):  # the second has the size of the first
            return {key: value for key, value in json.loads(file.read_bytes()).items() if key not in LOADING_NOTES}
        return dict(deserialize(file.read_bytes())) if file.suffix == ".safetensors" else file.read_bytes()

    return {str(file.relative_to(folder)): read(file) for file in contents(folder) if file.name != PLACES}


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file() and file.name != ".lock"}


def set_writable(folder, is_writable):
    for path in (folder, *folder.rglob("*")):
        path.chmod(path.stat().st_mode | 0o200 if is_writable else path.stat().st_mode & ~0o222)


class Subject:
    """A recipe, and what its unbroken run gives."""

    def __init__(self, name, table, folder, command=Command):
        self._command = command
        self.name, self.recipe = name, write_recipe(folder / f"{name}.toml", table)
        self.unbroken = folder / f"unbroken-{name}"
        history = self.train(self.unbroken).succeeds().history
        assert all(step["grad_norm"] > 0 for step in etude.Run(self.unbroken).metrics), f"{name} does not train"
        self.expected = results(self.unbroken)
        self.seconds = defaultdict(list)
        for (phase, begun), (_, ended) in itertools.pairwise(history):
            self.seconds[phase].append(ended - begun)
        self.control(folder / f"control-{name}")

    def train(self, out, *settings, **options):
        return self._command(self.recipe, out, *settings, **options)

    def differences(self, out):
        found = results(out)
        return sorted(name for name in found | self.expected if found.get(name) != self.expected.get(name))

    def recovers(self, out):
        """A run that began again from nothing would end in the same files, so its steps are counted too."""
        logged = sum(len(list(Log(file))) for file in out.rglob("metrics.jsonl"))
        made = sum(phase == "step" for phase, _ in self.train(out).succeeds().history)
        redone = logged + made - len(self.seconds["step"])
        assert redone <= CHECKPOINT_EVERY, f"{redone} steps were lost"
        assert not (differing := self.differences(out)), f"unlike the unbroken run's: {differing}"

    def learnt_alike(self, out):
        """For runs against servers, whose batches form as requests arrive, so that the last bits may differ."""

        def learnt(run):
            attempts = [attempt for log in sorted(run.glob("rollouts/*")) for attempt in Log(log)]
            weights = load_file(next(max(run.glob("checkpoints/*")).glob("*.safetensors")))
            return [(each["problem"], each["completion"]) for each in attempts], weights

        (completions, weights), (expected, expected_weights) = learnt(out), learnt(self.unbroken)
        assert completions == expected, "the rollouts are unlike the unbroken run's"
        torch.testing.assert_close(weights, expected_weights, rtol=0, atol=1e-4)

    def control(self, out):
        """Shows that the comparison can fail, on a resume that has lost Adam's moments and says nothing of it."""
        shutil.copytree(self.unbroken, out)
        *_, earlier, last = sorted(out.glob("checkpoints/*"))
        shutil.rmtree(last)
        (earlier / "optimizer" / UNTOUCHED).touch()
        self.train(out).succeeds()
        weights = next(last.glob("*.safetensors")).relative_to(out)
        assert str(weights) in self.differences(out), f"a wrong resume of {self.name} passes for a right one"


class Drills:
    def __init__(self, folder, options):
        self._folder, self._options, self._random = folder, options, random.Random(options.seed)
        self.tried, self.survived, self.landings = Counter(), Counter(), Counter()
        (folder / "reward.py").write_text(REWARD)
        often = {"steps": 7, "checkpoint_every": CHECKPOINT_EVERY, "keep_checkpoints": 2, "eval.every": 3}
        reward = {"task.verifier": f"{folder}/reward.py:reward", "task.timeout": 0.5, "task.correct_at": 0.5}
        sft = {"stages.sft": {"steps": 3, "objective": {"name": "sft"}, "blocks": {"name": "fixed", "size": 8}}}
        changes = {"autoregressive": often | reward, "diffusion": often | reward | sft, "agent": often}
        self._tables = {kind: override(table, changes[kind]) for kind, table in recipes(folder).items()}

    @functools.cached_property
    def _subjects(self):
        return [Subject(kind, self._tables[kind], self._folder) for kind in KINDS]

    @functools.cached_property
    def _pairs(self):
        """On two ranks. Each holds the whole of the first model, and half of the second."""
        kinds = ("autoregressive", "agent")
        return [Subject(f"two-{kind}", self._tables[kind], self._folder, TwoRanks) for kind in kinds]

    @contextmanager
    def _trial(self, drill, detail, out=None):
        """Gives a place for a run. `self._faults` is how many faults the trial stands for."""
        out, self._faults = out or self._folder / "trial", 1
        try:
            yield out
            self.survived[drill] += self._faults
        except AssertionError as failure:
            print(f"FAILED {drill}, {detail}: {failure}", file=sys.stderr)
            self._faults = max(1, self._faults)
        self.tried[drill] += self._faults
        if out.exists():
            set_writable(out, True)
            shutil.rmtree(out)

    def kills(self):
        """Each run is killed twice, so that resuming is broken into too. Phases take turns, however short they are."""
        subjects, phases = (
            itertools.cycle(self._subjects),
            itertools.cycle(["step", "checkpoint", "evaluation", "step", "start"]),
        )
        while (left := self._options.kills - self.tried["kills"]) > 0:
            subject = next(subjects)
            with self._trial("kills", subject.name) as out:
                self._faults = 0
                for phase in itertools.islice(phases, min(2, left)):
                    times = self._random.randint(1, max(1, len(subject.seconds[phase]) * 2 // 3))
                    command = subject.train(out).reach(phase, times)
                    time.sleep(self._random.uniform(0, fmean(subject.seconds[phase])))
                    command.send(signal.SIGKILL)
                    if command.wait().status:  # or it had finished, and no fault is counted
                        self._faults += 1
                        self.landings[command.history[-1][0]] += 1
                        assert command.status == -signal.SIGKILL, command.output[-600:]
                subject.recovers(out)

    def full_disk(self):
        """It fills at each of the first pages, which hold the small files, and then at random. It is tried twice."""
        disk = self._folder / "disk"
        for subject in self._subjects:
            needed = sum(map(len, contents(subject.unbroken).values())) // PAGE
            for free in [*range(12), *self._random.sample(range(12, needed), 4)]:
                with self._trial("full_disk", f"{subject.name} with {free} pages", disk / "run") as out:
                    (disk / "ballast").write_bytes(bytes(DISK_BYTES - free * PAGE))
                    try:
                        for _ in range(2):
                            subject.train(out).refuses(str(out), "No space left", "same command")
                    finally:
                        (disk / "ballast").unlink()
                    subject.recovers(out)

    def truncated_checkpoint(self):
        """Each file of the last checkpoint in turn is cut in half. The message's remedy is then followed."""
        for subject in self._subjects:
            *_, last = sorted(subject.unbroken.glob("checkpoints/*"))
            for file in sorted(file.relative_to(subject.unbroken) for file in last.rglob("*") if file.is_file()):
                with self._trial("truncated_checkpoint", f"{subject.name}, {file}") as out:
                    shutil.copytree(subject.unbroken, out)
                    os.truncate(out / file, (out / file).stat().st_size // 2)
                    before = contents(out)
                    subject.train(out).refuses(last.name, "damaged", "move it out")
                    assert contents(out) == before, "the refusal changed the run"
                    shutil.rmtree(out / "checkpoints" / last.name)
                    subject.recovers(out)

    def read_only(self):
        """Before the run, in the middle of it, and when it is resumed."""
        for subject in self._subjects:
            with self._trial("read_only", f"{subject.name}, from the start") as out:
                out.mkdir(0o555)
                subject.train(out / "run").refuses(str(out), "cannot be written")
                set_writable(out, True)
                subject.recovers(out / "run")
            with self._trial("read_only", f"{subject.name}, halfway") as out:
                command = subject.train(out).reach("step", 5)
                command.send(signal.SIGSTOP)
                set_writable(out, False)
                command.send(signal.SIGCONT)
                command.refuses(str(out), "cannot be written")
                subject.train(out).refuses(str(out), "cannot be written")
                set_writable(out, True)
                subject.recovers(out)

    def two_runs(self):
        """The first is held still while it loads, steps or saves, so that the second surely meets it."""
        for subject, phase in itertools.product(self._subjects, ("start", "step", "checkpoint")):
            with self._trial("two_runs", f"{subject.name}, in {phase}") as out:
                first = subject.train(out).reach(phase)
                while not (out / "run.json").exists() and first.is_running:
                    time.sleep(0.001)
                first.send(signal.SIGSTOP)
                try:
                    subject.train(out).refuses(str(out), "in use")
                finally:
                    first.send(signal.SIGCONT)
                    first.succeeds()
                subject.recovers(out)

    def bad_reward(self):
        """From the third step's end, on every completion and then on a tenth of them."""
        subject, switch = self._subjects[0], self._folder / "fault"
        for fault, cause in {"raises": "ZeroDivisionError", "hangs": "took more than", "nan": "returned nan"}.items():
            with self._trial("bad_reward", f"always {fault}") as out:
                switch.write_text(f"{fault} 1")
                subject.train(out).refuses("verifier", cause)
                assert (out / "checkpoints/step-000003").exists(), "the last step was not saved"
                switch.unlink()
                subject.recovers(out)
            with self._trial("bad_reward", f"sometimes {fault}") as out:
                switch.write_text(f"{fault} 0.1")
                assert "verifier broke" in subject.train(out).succeeds().output, "there was no warning"
                attempts = [attempt for log in out.glob("rollouts/train-*") for attempt in Log(log)]
                broken = [attempt for attempt in attempts if attempt["error"]]
                assert broken, "no reward broke"
                assert all(cause in each["error"] and each["advantage"] == 0 for each in broken), "one was trained on"
                assert all(step["grad_norm"] > 0 for step in etude.Run(out).metrics), "a step was lost"
            switch.unlink(missing_ok=True)

    def out_of_memory(self):
        """While it learns, the process may grow by 16 MiB, which is too little for a step's 512 rollouts at once."""
        settings = ["steps=1", "eval=false", "stages=false", "group_size=256", "micro_batch_tokens=1000000"]
        for subject in self._subjects:
            with self._trial("out_of_memory", subject.name) as out:
                subject.train(out / "whole", *settings).succeeds()
                printed = subject.train(out / "split", *settings, spare_bytes=2**24).succeeds().output
                assert "ran out of memory" in printed, "the pass was not split"
                whole, split = (gradient(out / name) for name in ("whole", "split"))
                assert (whole - split).norm() < 1e-4 * whole.norm(), "the gradients differ"

    def two_ranks(self):
        """One of the two is killed, or told to stop, as a step or a checkpoint begins. The other must end too."""
        cases = itertools.product(self._pairs, (0, 1), (signal.SIGKILL, signal.SIGTERM), ("step", "checkpoint"))
        for subject, rank, number, phase in self._some(cases):
            with self._trial("two_ranks", f"{subject.name}, {number.name} to rank {rank} in a {phase}") as out:
                job = subject.train(out, holds=[(phase, 2)])
                with job.held():
                    (job.follower if rank else job).send(number)
                assert job.wait().status, "it went on"
                if number == signal.SIGTERM:
                    assert job.status == job.follower.status == 128 + number, job.output[-600:]
                subject.recovers(out)

    def servers(self):
        """A run on one rank or two samples on two servers, and the fault comes at its fourth step."""
        words = {"one dies": "is dropped", "one freezes": "no sign of life", "one restarts": "has rejoined"}
        words |= {"both die": "Resuming", "the trainer dies": "Resuming"}
        model = self._tables["autoregressive"]["model"]["name"]
        for fault, ranks in self._some(itertools.product(words, (1, 2))):
            subject = (self._subjects if ranks == 1 else self._pairs)[0]
            with self._trial("servers", f"{subject.name}, {fault}") as out, ExitStack() as stack:
                first, second = servers = [Server(model, out) for _ in range(2)]
                for server in servers:
                    stack.callback(server.kill)
                settings = [f"servers.addresses={first.address},{second.address}", "servers.silence=10"]
                job = subject.train(out, *settings, holds=[("step", 4), ("step", 6)][: 1 + (fault == "one restarts")])
                with job.held():
                    if fault == "the trainer dies":
                        job.send(signal.SIGKILL)
                    elif fault == "one freezes":
                        first.freeze()
                    else:
                        for server in servers[: 1 + (fault == "both die")]:
                            server.kill()
                if fault == "one restarts":
                    with job.held():
                        first.start()
                if fault == "both die":
                    job.refuses("No server is left")
                    for server in servers:
                        server.start()
                elif fault == "the trainer dies":
                    job.wait()
                if words[fault] == "Resuming":
                    job = subject.train(out, *settings)
                assert words[fault] in job.succeeds().output, f"it never said '{words[fault]}'"
                subject.learnt_alike(out)

    def _some(self, cases):
        cases = list(cases)
        return self._random.sample(cases, min(len(cases), self._options.cases or len(cases)))


def gradient(run):
    """Adam's first moment, which is a weighted sum of the gradients so far."""
    moments = functools.reduce(dict.__or__, map(load_file, run.glob("checkpoints/*/optimizer/*.safetensors")))
    return torch.cat([moments[name].flatten() for name in sorted(moments) if name.endswith("exp_avg")])


DRILLS = [name for name in vars(Drills) if not name.startswith("_")]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("drills", nargs="*", metavar="DRILL", help=f"By default all of: {', '.join(DRILLS)}.")
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--cases", type=int, help="Try only so many of two_ranks and of servers.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.drills).difference(DRILLS):
        parser.error(f"there is no drill {unknown.pop()}")
    if not options.inside:
        with tempfile.TemporaryDirectory() as folder:
            mounts = ["--dev-bind", "/", "/", "--size", str(DISK_BYTES), "--tmpfs", f"{folder}/disk"]
            walls = [bubblewrap.executable(), *mounts, "--cap-drop", "ALL", "--die-with-parent"]
            sys.exit(subprocess.call([*walls, sys.executable, *sys.argv, "--inside", folder]))

    drills = Drills(options.inside, options)
    for name in options.drills or DRILLS:
        getattr(drills, name)()
        print(f"{name}: {drills.survived[name]} of {drills.tried[name]}", file=sys.stderr)
    each = {name: {"survived": drills.survived[name], "tried": tried} for name, tried in drills.tried.items()}
    totals = {"survived": drills.survived.total(), "tried": drills.tried.total()}
    print(json.dumps({**totals, **each, "kills_landed_in": drills.landings}))
    sys.exit(drills.survived != drills.tried)


if __name__ == "__main__":
    main()
