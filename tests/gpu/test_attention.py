"""Long sequences: the same attention as under a dense mask, in far less memory than one."""

import tracemalloc
import weakref
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from etude.models.causal import attention as causal
from etude.models.causal.attention import Kernel
from etude.models.causal.pack import Pack as CausalPack
from etude.models.diffusion import attention as diffusion
from etude.models.diffusion.attention import ONE_BLOCK, Grid
from etude.models.diffusion.pack import Pack, Span

HEADS, KEY_HEADS, DIM = 4, 2, 32
LONG = 65_536
RULES = {"plain": (None, None), "window": (20, None), "softcap": (None, 2.0), "both": (20, 2.0)}
GRIDS = {"bidirectional": ONE_BLOCK, "blocks": Grid(0, 4), "answer": Grid(21, 8), "uneven": Grid(0, 4, (21, 24, 35))}

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


@pytest.fixture(params=["whole", "strips", "recomputed strips"])
def masks(request, monkeypatch):
    if request.param == "strips":
        monkeypatch.setattr(causal, "CPU_STRIP", 32)
    if request.param == "recomputed strips":
        for module in (causal, diffusion):
            monkeypatch.setattr(module, "LARGEST_MASK", 700)


def inputs(tokens, device, dtype, heads=(HEADS, KEY_HEADS, KEY_HEADS)):
    """Queries, keys and values of [tokens, heads, dim]."""
    return [torch.randn(tokens, count, DIM, device=device, dtype=dtype, requires_grad=True) for count in heads]


def dense(query, key, value, visible, softcap=None):
    key, value = (part.float().repeat_interleave(HEADS // KEY_HEADS, dim=1) for part in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query.float(), key) * DIM**-0.5
    scores = torch.tanh(scores / softcap) * softcap if softcap else scores
    weights = scores.masked_fill(~torch.from_numpy(visible).to(query.device), -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, value).flatten(1)


def assert_same(fast, plain, parts):
    weights = torch.randn_like(plain)
    results = [[output, *torch.autograd.grad((output * weights).sum(), parts)] for output in (fast, plain)]
    tolerance = 1e-4 if parts[0].dtype is torch.float32 else 0.03
    for ours, theirs in zip(*results, strict=True):
        assert (ours.float() - theirs.float()).norm() < tolerance * theirs.float().norm()


def attend_causally(pack, parts, window, softcap):
    by_head = (part.transpose(0, 1)[None] for part in parts)
    return pack.attend(Kernel(DIM**-0.5, window, softcap), *by_head)[0].flatten(1)


def two_copies(grid, prompt, length, token):
    """A shared prompt, a clean answer and a noised one."""
    shared = Span((0,) * grid.start(prompt), 0, grid.of_prompt)
    answer = (token,) * (length - len(shared.tokens))
    clean = Span(answer[: grid.start(length - 1) - len(shared.tokens)], len(shared.tokens), grid, (shared,))
    return Span(answer, clean.start, grid, (shared, clean), is_noised=True)


@each_dtype
@pytest.mark.parametrize("rule", RULES)
def test_shared_prompts_equal_each_row_under_a_dense_mask(device, dtype, rule, masks):
    torch.manual_seed(0)
    window, softcap = RULES[rule]
    pack = CausalPack([((0,) * 45, (token,) * size) for token, size in enumerate((50, 37, 3))], device)
    parts, plain = inputs(pack.tokens.numel(), device, dtype), []
    for places in pack.places():
        distance = np.arange(len(places))[:, None] - np.arange(len(places))
        plain.append(dense(*(part[places] for part in parts), (distance >= 0) & (distance < (window or LONG)), softcap))
    fast = attend_causally(pack, parts, window, softcap)
    assert_same(torch.cat([fast[places] for places in pack.places()]), torch.cat(plain), parts)


@pytest.mark.parametrize("softcap", [None, 5000.0])
@pytest.mark.parametrize("autocast", [False, True])
def test_large_keys_lose_nothing_to_bfloat16_scores(device, softcap, autocast):
    """Qwen2's keys share a large bias. The softmax cancels it, unless the scores were rounded first."""
    torch.manual_seed(0)
    pack = CausalPack([((0,) * 20, (token,) * 30) for token in range(2)], device)
    query, key, value = inputs(pack.tokens.numel(), device, torch.bfloat16)
    parts = [query, key + 100 * torch.randn_like(key[0]), value]
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        fast = attend_causally(pack, parts, None, softcap)
    for places in pack.places():
        plain = dense(*(part[places] for part in parts), np.tri(len(places), dtype=bool), softcap)
        assert (fast[places] - plain).norm() < 0.01 * plain.norm()


@each_dtype
@pytest.mark.parametrize("kind", GRIDS)
def test_blocks_equal_each_row_under_a_dense_mask(device, dtype, kind, masks):
    torch.manual_seed(0)
    grid, lengths = GRIDS[kind], (83, 76, 40)
    runs = [Span((1,) * length, 0, grid) for length in lengths]
    runs += [] if grid is ONE_BLOCK else [two_copies(grid, 21, length, length) for length in lengths]
    pack = Pack(runs, device)
    parts, fast, plain = inputs(len(pack.tokens), device, dtype), [], []
    output = pack.attend(*parts)
    for run in dict.fromkeys(each for last in runs for each in (*last.past, last)):
        past, own = pack.places(run.past), pack.places([run])
        earlier, blocks = (np.array([grid.start(int(at)) for at in pack.positions[places]]) for places in (past, own))
        among_own = blocks[:, None] == blocks if run.is_noised else blocks[:, None] >= blocks
        visible = np.concatenate([blocks[:, None] > earlier, among_own], axis=1)
        plain.append(dense(parts[0][own], parts[1][past + own], parts[2][past + own], visible))
        fast.append(output[own])
    assert_same(torch.cat(fast), torch.cat(plain), parts)


@pytest.mark.parametrize("kind", GRIDS)
def test_the_last_layer_attends_only_where_it_is_read(device, kind, masks):
    torch.manual_seed(0)
    grid, lengths = GRIDS[kind], (83, 76, 40)
    spans = [Span((1,) * size, 0, grid) if grid is ONE_BLOCK else two_copies(grid, 21, size, size) for size in lengths]
    pack = Pack(spans, device)
    parts = inputs(len(pack.tokens), device, torch.float32)
    wanted = np.array([place for span in spans[:2] for place in pack.places([span])[:9:-3]])
    last = pack.attend_at(wanted)(*parts)
    torch.testing.assert_close(last[wanted], pack.attend(*parts)[wanted], atol=1e-4, rtol=0)
    assert not last[pack.places(spans[2:])].any()


def test_layers_share_their_masks_and_keep_no_view_of_the_whole_pack(device):
    pack, kept = CausalPack([((0,) * 20, (token,) * size) for token, size in enumerate((30, 25))], device), []
    for _ in range(2):
        parts, saved = inputs(pack.tokens.numel(), device, torch.float32), []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            attend_causally(pack, parts, 25, None)
        kept.append({each.untyped_storage().data_ptr(): each for each in saved if each.is_floating_point()})
        assert not kept[-1].keys() & {part.untyped_storage().data_ptr() for part in parts}
    if device.type == "cpu":  # CUDA's kernel keeps a padded copy
        assert [kept[0][both].shape for both in kept[0].keys() & kept[1].keys()] == [(2 * 30, 20 + 30)]


class Allocations(TorchDispatchMode):
    """The most bytes that tensors have held at once."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for storage in (each.untyped_storage() for each in tree_leaves(result) if isinstance(each, torch.Tensor)):
            if id(storage) not in self.live:
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage))
                self.peak = max(self.peak, sum(self.live.values()))
        return result


def cpu_kernel(query, key, value, bias, is_causal, scale, enable_gqa):
    """The meta device would choose plain products."""
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return kernel(query, key, value, is_causal=is_causal, attn_mask=bias, scale=scale)[0]


@contextmanager
def allocations(device):
    if device.type == "meta":
        with Allocations() as seen:
            yield seen
    else:
        torch.cuda.reset_peak_memory_stats()
        seen, before = SimpleNamespace(), torch.cuda.memory_allocated()
        yield seen
        seen.peak = torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize("case", ["plain", "both", "blocks"])
def test_65536_tokens_take_less_memory_than_their_mask(device, case, monkeypatch):
    if device.type == "cpu":  # which goes through the shapes, and leaves the arithmetic out
        device = torch.device("meta")
        monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", cpu_kernel)
        monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # the meta device has none
    tracemalloc.start()
    if case == "blocks":
        pack = Pack([two_copies(Grid(0, 32), LONG * 3 // 4, LONG, 1)], device)
    else:
        pack = CausalPack([((0,) * (LONG * 3 // 4), (token,) * (LONG // 4)) for token in range(2)], device)
    on_host = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    with allocations(device) as seen:
        heads = (1, 1, 1) if case == "both" else (2, 1, 1)
        parts = inputs(np.prod(pack.tokens.shape), device, torch.bfloat16, heads)
        output = pack.attend(*parts) if case == "blocks" else attend_causally(pack, parts, *RULES[case])
        output.sum().backward()
    assert parts[0].nbytes < seen.peak
    assert on_host + seen.peak < LONG**2 / 4  # a mask of booleans takes a byte for each pair
