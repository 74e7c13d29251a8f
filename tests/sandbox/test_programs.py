"""What a program can reach and use up. Every greedy program here stops by itself soon after its limit."""

import json
import os
import resource
import signal
import socket
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from etude.core.errors import EtudeError
from etude.sandbox import bubblewrap
from etude.sandbox.programs import Sandbox, last_words
from tests.sandbox.fixtures import sandbox  # noqa: F401

pytestmark = pytest.mark.usefixtures("sandbox")

REPOSITORY = Path(__file__).parents[2]
NOBODY = 65534

TRAINER = """
import json, os, signal, sys
from etude.sandbox.programs import Sandbox, last_words
job = json.loads(sys.argv[1])
sandbox = Sandbox(**job["settings"])
if job["user"]:
    os.setgroups([]), os.setgid(job["user"]), os.setuid(job["user"])
if job["survives_ctrl_c"]:
    signal.signal(signal.SIGINT, lambda *_: None)
finished = sandbox.run(job["source"])
print(json.dumps([finished.status, finished.stdout[:1000].decode()]))
"""


@pytest.fixture(params=["this user", "an ordinary user"])
def user(request):
    if request.param == "this user":
        return None
    if os.getuid() != 0:
        pytest.skip("only root can run this as a second user")
    if Path("/proc/self/uid_map").read_text().split()[-1] != "4294967295":
        pytest.skip("this container may have no second user")
    return NOBODY


def start_trainer(source, user=None, survives_ctrl_c=False, env=None, **settings):
    """A process of its own that runs `source` in the sandbox."""
    job = {"source": source, "user": user, "settings": settings, "survives_ctrl_c": survives_ctrl_c}
    view = []
    if user:  # Python may be installed in root's private home, so show the user a home that holds only that.
        view = [bubblewrap.executable(), "--dev-bind", "/", "/", "--tmpfs", Path.home()]
        for folder in (Path(sys.base_prefix), Path(sys.prefix), REPOSITORY):
            view += ["--dir", folder.parent, "--ro-bind", folder, folder]
    command = [*view, sys.executable, "-c", TRAINER, json.dumps(job)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True, env=env)


def run_as(user, source, **settings):
    if user is None:
        finished = Sandbox(**settings).run(source)
        return finished.status, finished.stdout[:1000].decode()
    return tuple(json.loads(start_trainer(source, user, **settings).communicate()[0]))


def marked_child(seconds=40):
    """A mark, and a program that leaves a sleeping child with that mark in its command line."""
    mark = uuid.uuid4().hex
    return mark, f"import subprocess; child = subprocess.Popen([{mark!r}, '{seconds}'], executable='sleep'"


def processes_marked(mark):
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            found += [int(folder.name)] * (folder / "cmdline").read_bytes().startswith(mark.encode())
    return found


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_program_reads_its_input_and_its_status_and_output_come_back():
    source = "import sys; print(open('/dev/stdin').read().upper()); print('é', file=sys.stderr); exit(3)"
    finished = Sandbox().run(source, b"x" * 200_000)
    assert (finished.stdout, finished.stderr.decode(), finished.status) == (b"X" * 200_000 + b"\n", "é\n", 3)


def test_no_network(user):
    with socket.create_server(("127.0.0.1", 0)) as server:
        source = f"import socket; print(socket.socket().connect_ex({server.getsockname()}) == 0)"
        assert Sandbox(unconfined=True).run(source).stdout == b"True\n"
        assert run_as(user, source) == (0, "False\n")


def test_localhost_resolves(user):
    assert run_as(user, "import socket; print(socket.gethostbyname('localhost'))") == (0, "127.0.0.1\n")


def test_an_engines_error_is_found_under_its_colours():
    assert last_words(b"\x1b[91mERROR  : no namespace\n\x1b[0m") == "ERROR  : no namespace"
    assert last_words("pulling\ncause\n\nSee --help.\n", lines=2) == "cause See --help."


def test_none_of_the_users_files_or_environment(user, tmp_path, monkeypatch):
    monkeypatch.setenv("ETUDE_TEST_MARK", "private")
    (tmp_path / "notes").write_text("private")
    hidden = [tmp_path / "notes", REPOSITORY / "pyproject.toml", Path(sys.prefix, "pyvenv.cfg"), Path("/etc/passwd")]
    source = f"""
import os, sys, numpy
print([path for path in {list(map(str, hidden))} if os.path.exists(path)], "ETUDE_TEST_MARK" in os.environ)
print([path for path in ("/", "/dev", "/usr/lib", *sys.path) if os.access(path, os.W_OK)], os.listdir())
print(os.getuid() == 0, sorted(name for name in os.listdir("/proc") if name.isdigit()))
"""
    assert run_as(user, source) == (0, "[] False\n[] []\nFalse ['1', '2']\n")


def test_limits_on_memory_processes_and_disk(user):
    source = """
import os, time
def count(action):
    for done in range(40):
        try:
            action(done)
        except (OSError, MemoryError):
            return done
    return 40
held = []
print(count(lambda _: held.append(bytes(16 << 20))), held.clear())
print(count(lambda n: open(f"/tmp/{n}", "wb", 0).write(bytes(1 << 20))))
print(count(lambda n: open(f"/dev/shm/{n}", "wb", 0).write(bytes(1 << 20))), flush=True)
print(count(lambda _: os.fork() or (time.sleep(20), os._exit(0))))
"""
    status, printed = run_as(user, source, memory_mb=128, processes=8, disk_mb=4)
    allocations, _, files, shared_files, children = printed.split()
    assert status == 0
    assert 4 <= int(allocations) < 8
    assert files == shared_files == "4"
    assert 4 <= int(children) < 8


def test_a_flood_of_output_is_stopped(user):
    assert run_as(user, "while True: print('x' * 999)", output_mb=1)[0] == "too much output"


@pytest.mark.parametrize(("ending", "status"), [("", 0), ("while True: pass", "timeout")])
def test_a_child_does_not_outlive_the_program(user, ending, status):
    mark, source = marked_child()
    assert run_as(user, f"{source}, start_new_session=True); print('on', flush=True)\n{ending}", seconds=1) == (
        status,
        "on\n",
    )
    assert not processes_marked(mark)


def test_signals_from_the_program_harm_only_itself(user):
    source = (
        "import os, contextlib\nfor sign in (2, 15, 19, 9):\n with contextlib.suppress(OSError): os.kill(1, sign)\n"
    )
    assert run_as(user, source + "os.kill(0, 9)")[0] == -signal.SIGKILL


@pytest.mark.parametrize("unconfined", [False, True])
@pytest.mark.parametrize("blow", [signal.SIGINT, signal.SIGKILL])
def test_nothing_is_left_when_the_trainer_is_stopped(tmp_path, blow, unconfined):
    mark, source = marked_child()
    env = os.environ | {"TMPDIR": str(tmp_path)}
    with start_trainer(
        f"{source}); open('f', 'w'); child.wait()", env=env, seconds=60, unconfined=unconfined
    ) as trainer:
        wait_until(lambda: processes_marked(mark))
        os.killpg(trainer.pid, blow)
    wait_until(lambda: not processes_marked(mark) and not list(tmp_path.iterdir()))


def test_ctrl_c_at_the_terminal_does_not_reach_a_program_under_way():
    mark, source = marked_child(seconds=1)
    with start_trainer(f"{source}); print(child.wait())", survives_ctrl_c=True) as trainer:
        wait_until(lambda: processes_marked(mark))
        os.killpg(trainer.pid, signal.SIGINT)
        assert json.loads(trainer.communicate()[0]) == [0, "0\n"]


def test_a_program_whose_sandbox_is_killed_from_outside_runs_again():
    def parent(process):
        return int(Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[1])

    mark, source = marked_child()
    with ThreadPoolExecutor() as pool:
        running = pool.submit(Sandbox(seconds=3).run, f"{source}); child.wait()")
        wait_until(lambda: processes_marked(mark))
        os.kill(parent(parent(*processes_marked(mark))), signal.SIGKILL)
        assert running.result().status == "timeout"


def test_programs_in_many_threads_share_nothing_and_hash_alike():
    source = "import os; print(os.listdir(), hash('etude'), input()); open('left', 'w')"
    with ThreadPoolExecutor(8) as pool:
        printed = list(pool.map(lambda n: Sandbox().run(source, b"%d" % n).stdout.split(), range(16)))
    assert printed == [[b"[]", printed[0][1], b"%d" % n] for n in range(16)]


@pytest.mark.parametrize(("script", "cause"), [(None, "not installed"), ("echo refused >&2; exit 1", "refused")])
def test_without_a_working_sandbox_the_remedy_is_named(tmp_path, monkeypatch, script, cause):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    if script:
        (tmp_path / "bwrap").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(EtudeError, match=f"(?s){cause}.*apt install bubblewrap.*unconfined=true"):
        Sandbox().check()
    Sandbox(unconfined=True).check()


def test_a_limit_that_cannot_hold_is_refused():
    with pytest.raises(EtudeError, match="cannot be enforced"):
        Sandbox.parse({"unconfined": True, "processes": 8})


def test_a_program_is_stopped_in_a_process_with_a_thousand_open_files():
    if 0 <= resource.getrlimit(resource.RLIMIT_NOFILE)[0] < 2048:
        pytest.skip("needs `ulimit -n 2048`")
    with ExitStack() as stack:
        for _ in range(1024):
            stack.enter_context(Path(os.devnull).open())
        assert Sandbox(seconds=0.2).run("import time; time.sleep(3)").status == "timeout"
