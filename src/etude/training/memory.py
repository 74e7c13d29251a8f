"""How much memory a recipe takes on each device, worked out from the model's sizes."""

import math
import os
from dataclasses import dataclass

import torch

from etude.core.environment import Limits
from etude.learner.micro_batches import ACCELERATOR_BUDGET, CPU_BUDGET
from etude.models.hardware import LARGEST_PACKED_MODEL, choose_device, choose_dtype
from etude.models.loading import reopened
from etude.models.outline import Outline, is_at_hand, outline
from etude.models.readout import ACCELERATOR_CHUNK, CPU_CHUNK
from etude.runs.run import locate_model
from etude.tasks.named.mix import Mix
from etude.tasks.task import Task
from etude.training.recipe import Recipe

GIB = 2**30
PROMPT_TOKENS = 256
"""Assumed, unless `model.context` is set: then every row is taken to fill it."""
CPU_RUNTIME, GPU_RUNTIME = 0.6 * GIB, 1.5 * GIB
"""Python with its libraries, as measured; a GPU's context and work space, as a round allowance."""


@dataclass(frozen=True)
class Estimate:
    """In bytes, for one process."""

    recipe: Recipe
    model: Outline
    processes: int
    on_cpu: bool
    element: int
    """Bytes per number in matrix products."""

    def parts(self) -> dict[str, float]:
        training, sampling = self._activations() + self._gathered(), self._sampling()
        # Under lag both run at once. Otherwise each takes the memory that the other has freed.
        passes = {"training pass": training, "sampling": sampling}
        if not self.recipe.max_lag:
            passes = dict([max(passes.items(), key=lambda part: part[1])])
        return {
            "weights": self._weights(),
            "gradients and optimiser": self._trained() * self._states(),
            "sampler's weights": self._snapshot(),
            **passes,
            "runtime": CPU_RUNTIME if self.on_cpu else GPU_RUNTIME,
        }

    @property
    def row(self) -> int:
        """Tokens in a prompt and its completion."""
        recipe = self.recipe
        return recipe.model.context or min(PROMPT_TOKENS + self._replies, self.model.context or 2**62)

    @property
    def _replies(self) -> int:
        """The most tokens that a rollout samples."""
        return _turns(self.recipe.task) * self.recipe.sampling.max_tokens

    @property
    def _slices(self) -> int:
        return self.processes if self.recipe.is_sharded else 1

    @property
    def _prompt(self) -> int:
        return min(PROMPT_TOKENS, self.row // 2) if self.recipe.model.context else max(0, self.row - self._replies)

    def _trained(self) -> float:
        return self.model.in_adapter if self.recipe.model.lora else self.model.parameters / self._slices

    def _states(self) -> int:
        """Bytes beside each trained weight: its gradient, two moments, and any reference or past versions."""
        objective = self.recipe.objective
        return 4 * (3 + objective.needs_reference + self.recipe.max_lag * objective.estimator.denoises)

    def _weights(self) -> float:
        model, settings = self.model, self.recipe.model
        frozen = model.parameters * self.element - settings.quantise * model.in_layers * (self.element - 0.55)
        return 4 * self._trained() + (frozen / self._slices if settings.lora else 0)

    def _snapshot(self) -> float:
        if self.recipe.servers:
            return 0
        if not self.recipe.model.lora:
            return self.model.parameters * self.element
        base = self.model.parameters * self.element
        is_packed = self.on_cpu and self.element == 2 and base <= LARGEST_PACKED_MODEL
        return self.model.in_adapter * self.element + is_packed * base

    def _gathered(self) -> float:
        """The head, the running layer and the next, with the gradients of the first two."""
        if self._slices == 1:
            return 0
        model = self.model
        layer = (model.in_layers - model.in_experts * (1 - 1 / self.recipe.parallel.experts)) / model.layers
        rest = model.parameters - model.in_layers
        return self.element * (rest + 2 * layer) if self.recipe.model.lora else 4 * (2 * rest + 4 * layer)

    def _activations(self) -> float:
        recipe, model, element = self.recipe, self.model, self.element
        rows = math.ceil(recipe.prompts_per_step * recipe.group_size / self.processes)
        own = self.row - self._prompt
        per_row = own + self._prompt / recipe.group_size if model.shares_prompts else self.row
        budget = recipe.micro_batch_tokens or (CPU_BUDGET if self.on_cpu else ACCELERATOR_BUDGET)
        tokens = max(self.row, min(budget, rows * per_row))
        queries, keys = model.heads * model.head_dim, model.key_heads * model.head_dim
        # What a layer keeps for the backward pass: its norms' float32 inputs, and each product's input or output.
        kept: float = 8 * model.width + element * (2 * model.width + 2 * queries + 2 * keys + 4 * model.mlp_width)
        kept += element * 2 * keys * self.row / per_row  # each row's own copy of its prompt's keys and values
        kept += element * model.heads * self.row * (self.on_cpu and element == 2)  # scores, where nothing is fused
        is_cast = not recipe.model.lora and element == 2
        kept += 8 * model.width * (not recipe.model.lora) + 6 * model.width * is_cast
        recomputed = math.ceil(float(recipe.model.activation_checkpointing or 0) * model.layers)
        live = max(1, model.layers - recomputed)
        layers = tokens * (kept * (live + 1) + 4 * model.width * recomputed)
        casts = is_cast * element * (model.parameters - model.in_layers * (1 - live / model.layers))
        head = 14 * min(CPU_CHUNK if self.on_cpu else ACCELERATOR_CHUNK, tokens * model.vocabulary)
        head += (not recipe.model.lora) * 6 * model.vocabulary * model.width  # a chunk's share of the head's gradient
        return layers + casts + head

    def _sampling(self) -> float:
        recipe, model = self.recipe, self.model
        if recipe.servers:
            return 0
        rows = math.ceil(recipe.prompts_per_step * recipe.group_size / self.processes) * (1 + recipe.max_lag)
        rows = min(recipe.sampler_batch, rows)
        shared = self._prompt * (1 - 1 / recipe.group_size) * model.shares_prompts
        tokens, positions = rows * (self.row - shared), rows
        cache = tokens * model.attending_layers * 2 * model.key_heads * model.head_dim
        prefill = rows * (self._prompt - shared)
        if recipe.objective.estimator.denoises:
            positions *= min(recipe.sampling.max_tokens, getattr(recipe.blocks, "size", None) or 32)
            if not model.shares_prompts and not recipe.sampling.cache:
                cache, prefill = 0, tokens
        logits = 12 * min(positions * model.vocabulary, CPU_CHUNK if self.on_cpu else ACCELERATOR_CHUNK)
        return self.element * (cache + prefill * (4 * model.width + 3 * model.mlp_width)) + logits


def _turns(task: Task) -> int:
    """The most replies in a rollout, as far as the task's settings say."""
    if isinstance(task, Mix):
        return max(map(_turns, task.tasks.values()), default=1)
    return (task.limits or Limits()).turns if hasattr(task, "limits") else 1


def estimate(recipe: Recipe, processes: int, for_gpu: bool = False) -> Estimate:
    device = choose_device(recipe.model.device)
    is_bfloat16 = recipe.model.dtype != "float32" if for_gpu else choose_dtype(recipe.model.dtype, device).itemsize == 2
    return Estimate(
        recipe, outline(recipe.model), processes, device.type == "cpu" and not for_gpu, 2 if is_bfloat16 else 4
    )


def describe_memory(recipe: Recipe, processes: int, nodes: int, gpu_gib: float | None) -> list[str]:
    """`gpu_gib` plans for GPUs of that size, and not for this machine."""
    recipe = recipe.model_copy(update={"model": reopened(recipe.model, locate_model(recipe.model.name))})
    if not is_at_hand(recipe.model):
        return [f"Memory is not estimated without the model's sizes: hf download {recipe.model.name} config.json"]
    stages = (*(recipe.stages or {}).values(), recipe)
    origin = {key: getattr(recipe.model, key) for key in ("name", "scratch", "adapt_block_size")}
    stages = tuple(each.model_copy(update={"model": each.model.model_copy(update=origin)}) for each in stages)
    estimates = (estimate(each, processes * nodes, bool(gpu_gib)) for each in stages)
    worst = max(estimates, key=lambda each: sum(each.parts().values()))
    parts = {name: size / GIB for name, size in worst.parts().items() if size}
    total, room = sum(parts.values()), gpu_gib or _capacity(choose_device(recipe.model.device), processes) / GIB
    verdict = (
        "It fits."
        if total <= 0.8 * room
        else "It may just fit."
        if total <= room
        else f"It does not fit. {_remedy(worst)}"
    )
    return [
        f"Memory: about {total:.1f} GiB in each process, of {room:.1f}, for rows of {worst.row} tokens. {verdict}",
        "  " + ", ".join(f"{name} {size:.1f}" for name, size in parts.items()),
    ]


def _capacity(device: torch.device, processes: int) -> float:
    if device.type in ("cpu", "mps"):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / processes
    return torch.accelerator.get_memory_info(device)[1]


def _remedy(estimate: Estimate) -> str:
    parts = estimate.parts()
    return {
        "training pass": "Set model.activation_checkpointing=true, or lower micro_batch_tokens.",
        "sampling": "Lower sampler_batch, or sample on servers.",
        "sampler's weights": "Sample on servers, or use LoRA.",
    }.get(max(parts, key=parts.__getitem__), "Use LoRA, or shard the model over more processes.")
