"""Where etude starts vLLM, and with which flags and variables."""

import math
import os
import random
import shlex
import socket
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from etude.core.errors import EtudeError
from etude.core.sequences import batched
from etude.inference.remote.job import Job
from etude.inference.remote.settings import Servers, Vllm, find_program
from etude.inference.remote.wire import listed_logprobs
from etude.models.loading import load_policy
from etude.models.policy import Policy
from etude.models.settings import ModelSettings
from etude.models.shards import holds_shards
from etude.models.source import split_revision, unstack

LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
"""The values that --max-lora-rank takes."""
HEADROOM = 0.08
"""The share of a GPU that is left to neither side, for the learner's buffers and for gathering a weight."""
LOOPBACK = "127.0.0.1"
_PORTS = range(10000, 20000)
"""Below those that the system hands out, so that none is taken while a server restarts."""
_LEARNERS_VARIABLES = ("RANK", "LOCAL_", "WORLD_SIZE", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_", "SLURM_", "SRUN_")
"""Prefixes. With these, vLLM's workers would take themselves for the learner's, and srun would copy its layout."""
_JOB_VARIABLES = ("SLURM_JOB_ID", "SLURM_CONF", "SLURM_CONF_SERVER")


@dataclass(frozen=True)
class Placement:
    owner: int
    """The rank that starts and stops it."""
    host: str
    port: int
    gpus: tuple[int, ...]
    node: str | None = None
    """The Slurm node, if it is not the owner's."""

    @property
    def address(self) -> str:
        return f"http://{self.host}:{self.port}"


def place(vllm: Vllm, policy: Policy) -> list[Placement]:
    """All the job's servers. Every process calls it, and gets the same."""
    ranks, on_cpu = policy.ranks, policy.device.type == "cpu"
    machine = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    learners = ranks.gather((machine, None if on_cpu else policy.device.index))
    machines = [name for name, _ in learners]
    if vllm.nodes:
        return ranks.on_leader(lambda: _on_nodes(vllm, machines, on_cpu))
    if taken := [gpu for _, gpu in learners if gpu in vllm.gpus]:
        raise EtudeError(f"The learner runs on GPU {taken[0]}, which servers.vllm.gpus lists. Keep the two apart.")
    groups = {
        name: _grouped(vllm.gpus or [gpu for own, gpu in learners if own == name and gpu is not None], vllm)
        for name in machines
    }
    own = []
    if machines.index(machine) == ranks.rank:
        host = LOOPBACK if len(groups) == 1 else os.environ.get("VLLM_HOST_IP") or socket.gethostname()
        own = [
            Placement(ranks.rank, host, port, gpus) for gpus, port in zip(groups[machine], free_ports(), strict=False)
        ]
    return [placement for each in ranks.gather(own) for placement in each]


def _on_nodes(vllm: Vllm, learners: Sequence[str], on_cpu: bool) -> list[Placement]:
    """On the Slurm job's nodes that have no learner. Each is taken to have as many GPUs as this one."""
    addresses = {}
    if nodes := os.environ.get("SLURM_JOB_NODELIST"):
        listing = ["sinfo", "--noheader", "--Node", f"--nodes={nodes}", "--format=%N %o"]
        addresses = dict(map(str.split, subprocess.check_output(listing, text=True).splitlines()))
    if len(free := [node for node in addresses if node not in learners]) < vllm.nodes:
        raise EtudeError(
            f"servers.vllm.nodes is {vllm.nodes}, but this job has {len(free)} Slurm node(s) without a learner. "
            "Submit the script that --slurm writes, or use servers.vllm.gpus."
        )
    groups = _grouped(() if on_cpu else range(torch.accelerator.device_count()), vllm)
    return [
        Placement(0, addresses[node], port, gpus, node)
        for node in free[-vllm.nodes :]
        for gpus, port in zip(groups, free_ports(), strict=False)
    ]


def _grouped(gpus: Sequence[int], vllm: Vllm) -> list[tuple[int, ...]]:
    """The GPUs of each server on one machine. A machine without any has one server."""
    size = vllm.tensor_parallel
    if len(gpus) % size:
        raise EtudeError(f"servers.vllm.tensor_parallel is {size}, which does not divide a machine's {len(gpus)} GPUs.")
    return list(map(tuple, batched(gpus, size))) or [()]


def free_ports() -> Iterator[int]:
    for port in random.SystemRandom().sample(_PORTS, 1000):
        with socket.socket() as trial:
            try:
                trial.bind((LOOPBACK, port))
            except OSError:
                continue
        yield port


def starting_model(policy: Policy, job: Job, spare: Path) -> str:
    """What vLLM opens. If no folder or hub id holds it, it is written to `spare`. Every process calls it."""
    if policy.adapter is None:  # only the architecture counts, since a refit replaces every weight
        if job.model and not holds_shards(base := unstack(job.model)[0]):
            return base
        policy.save(spare, for_sampling=True)
        return str(spare)
    config = policy.adapter.active_peft_config
    base = "@".join(filter(None, [config.base_model_name_or_path, config.revision]))
    if not unstack(base)[1] and not holds_shards(base):
        return base
    # vLLM applies one adapter, so those below it are merged. Nor does it read shards.
    policy.ranks.on_leader(lambda: load_policy(ModelSettings(name=base, device="cpu", lora=None)).save(spare))
    return str(spare)


def memory_share(vllm: Vllm, policy: Policy, job: Job) -> float | None:
    """The share of each GPU that vLLM fills, or None for its own default. Every process calls it."""
    if vllm.memory or not vllm.shares_gpus or policy.device.type == "cpu":
        return vllm.memory
    torch.accelerator.empty_cache()
    free, total = torch.accelerator.get_memory_info(policy.device)
    share: float = min(policy.ranks.gather((free - job.pending_bytes()) / total - HEADROOM))
    if share <= 0:
        raise EtudeError("The learner leaves no room for vLLM on its GPUs. Give it others, with servers.vllm.gpus.")
    return round(share, 3)


def flags(settings: Servers, policy: Policy, job: Job, batch_size: int, memory: float | None) -> list[str]:
    """Those that the recipe implies, and then the user's own."""
    assert settings.vllm
    options: dict[str, object] = {
        "dtype": str(policy.dtype).removeprefix("torch."),
        "max-model-len": policy.renderer.context,
        "max-num-seqs": batch_size,
        "tensor-parallel-size": settings.vllm.tensor_parallel,
        "gpu-memory-utilization": memory,
        "load-format": "safetensors",
        "generation-config": "vllm",  # or the checkpoint's own defaults would shape the sampling
        "logprobs-mode": "processed_logprobs",
        "max-logprobs": listed_logprobs(job.training, policy.network.vocabulary),
        "language-model-only": True,
        "enable-prefix-caching": True,
        "enable-sleep-mode": settings.vllm.shares_gpus and policy.device.type != "cpu",
        "enable-return-routed-experts": job.replays_routing,
        "weight-transfer-config": settings.refit == "nccl" and '{"backend": "nccl"}',
        "middleware": "etude_guard.RequireKey",
        "disable-uvicorn-access-log": True,
    }
    if policy.adapter:
        config = policy.adapter.active_peft_config
        rank = max([config.r, *config.rank_pattern.values()])
        options["enable-lora"] = True
        options["max-lora-rank"] = next((each for each in LORA_RANKS if each >= rank), rank)
        options["enable-mixed-moe-lora-format"] = bool(config.target_parameters)
    given = (f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items() if value)
    return [*given, *shlex.split(settings.vllm.options)]


def command(vllm: Vllm, placement: Placement, model: str, flags: Sequence[str]) -> list[str]:
    repository, revision = split_revision(model)
    words = [find_program(vllm.program) or vllm.program, "serve", repository, *flags]
    words += [f"--host={placement.host}", f"--port={placement.port}"]
    if revision:
        words += [f"--revision={revision}", f"--tokenizer-revision={revision}"]
    if placement.gpus:
        words.append(f"--device-ids={','.join(map(str, placement.gpus))}")
    if placement.node:  # servers on one node overlap, so that each sees all its GPUs and takes its own by number
        step = ["--overlap", "--whole", "--nodes=1", "--ntasks=1", f"--nodelist={placement.node}", "--cpu-bind=none"]
        return ["srun", *step, *words]
    return words


def environment(vllm: Vllm, key: str, timeout: float) -> dict[str, str]:
    """The key is not a flag, since other users can read those."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if name in _JOB_VARIABLES or not (name.startswith(_LEARNERS_VARIABLES) or name == "VLLM_HOST_IP")
    }
    paths = [str(Path(__file__).with_name("guard")), *filter(None, [os.environ.get("PYTHONPATH")])]
    # vLLM builds some kernels with its own environment's ninja, and nobody has activated that environment.
    programs = Path(find_program(vllm.program) or vllm.program).resolve().parent
    return kept | {
        "PATH": os.pathsep.join([str(programs), *os.get_exec_path()]),
        "PYTHONPATH": os.pathsep.join(paths),
        "VLLM_API_KEY": key,
        "VLLM_HOST_IP": LOOPBACK,  # at which a server's own processes find each other
        "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),  # loopback, since gloo's sockets ask for no key
        "VLLM_USE_RUST_FRONTEND": "0",  # which takes no middleware
        "VLLM_ENGINE_READY_TIMEOUT_S": str(math.ceil(timeout)),
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
        "VLLM_NO_USAGE_STATS": "1",
    }
