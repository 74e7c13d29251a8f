"""A masked-diffusion model as a `Network`."""

import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from etude.core.errors import EtudeError
from etude.core.views import MASK, View
from etude.models.diffusion import weights
from etude.models.diffusion.attention import ONE_BLOCK, FlatLayout, Grid
from etude.models.diffusion.decoder import Decoder
from etude.models.diffusion.families import Config, family_of
from etude.models.diffusion.pack import Pack, Span
from etude.models.network import Network, declared_stops
from etude.models.weight_files import FILE_BYTES, write_weights


class DiffusionNetwork(Network):
    """Starts on the meta device, without weights."""

    module: Decoder
    context: int

    def __init__(self, config: Config, mask_token: int, generation_config: Config | None = None) -> None:
        self.config = config
        self.family = family_of(config)
        self.architecture = shape = self.family.architecture(config)
        with torch.device("meta"):
            self.module = Decoder(shape).eval()
        self.mask_token = mask_token
        self.vocabulary, self.context, self.block_size = shape.vocabulary, shape.context, shape.block_size
        self.block_causal = self.shares_prompts = shape.attention != "bidirectional"
        self._generation_config = generation_config or {}
        self.vendor_code: list[Path] = []
        """Never run here. It is copied beside saved weights, so that the vendor's own loader opens them."""
        self.stop_tokens = declared_stops(self._generation_config.get("eos_token_id"), config.get("eos_token_id"))

    @property
    def device(self) -> torch.device:
        return self.module.model.norm.weight.device

    def grid(self, prompt_length: int, block_size: int | None, block_ends: Sequence[int] = ()) -> Grid:
        """The attention blocks of a row, given as a `View` gives them."""
        if not self.block_causal:
            return ONE_BLOCK
        origin = prompt_length if self.architecture.attention == "answer_blocks" else 0
        if block_ends:
            return Grid(origin, self.block_size, tuple(prompt_length + end for end in (0, *block_ends)))
        return Grid(origin, block_size or self.block_size)

    def run(self, layout: FlatLayout, wanted: Sequence[int]) -> Tensor:
        """One forward pass. Returns the states at the `wanted` places of the layout."""
        places = np.array(wanted, np.int64)
        on_host = (np.where(layout.tokens == MASK, self.mask_token, layout.tokens), layout.positions, places)
        inputs = (torch.from_numpy(part).to(self.device, torch.long) for part in on_host)
        states: Tensor = self.module.model(*inputs, layout.attend, layout.attend_at(places))
        return states

    def read(self, views: Sequence[View]) -> Tensor:
        spans = [self._lay_out(view) for view in views]
        pack = Pack(spans, self.device)
        shift = self.architecture.shift
        wanted = []
        for view, span in zip(views, spans, strict=True):
            own, past = pack.places([span]), pack.places(span.past)
            for position in view.positions:
                position += len(view.prompt)
                # A shift leads from a block's first position into the block before, which is clean when decoding.
                is_first = shift and past and span.grid.start(position) == position
                wanted.append(past[position - 1] if is_first else own[max(position - shift - span.start, 0)])
        return self.run(pack, wanted)

    def logits(self, states: Tensor) -> Tensor:
        return self.module.head(states)

    def layers(self) -> Iterable[nn.Module]:
        return self.module.model.layers

    def projections(self) -> list[str]:
        inside = self.module.model.layers.named_modules(prefix="model.layers")
        return [name for name, child in inside if isinstance(child, nn.Linear)]

    def save(self, folder: Path, shard_bytes: int = FILE_BYTES) -> None:
        own = self.module.state_dict()
        if not all(tensor.is_floating_point() for tensor in own.values()):
            raise EtudeError("A model held in 4 bits cannot be saved. Save its adapter, or load it unquantised.")
        self.save_config(folder, self.module.model.norm.weight.dtype)
        write_weights(self.saved_weights(own.__getitem__), folder, shard_bytes)

    def saved_weights(self, read: Callable[[str], Tensor]) -> Iterator[tuple[str, Tensor]]:
        return weights.as_saved(self.module, self.family, read)

    def save_config(self, folder: Path, dtype: torch.dtype, for_shards: bool = False) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for file in self.vendor_code:
            shutil.copyfile(file, folder / file.name)
        config = {
            **self.config,
            "dtype" if "dtype" in self.config else "torch_dtype": str(dtype).removeprefix("torch."),
        }
        for name, content in (("config.json", config), ("generation_config.json", self._generation_config)):
            if content:
                (folder / name).write_text(json.dumps(content, indent=2) + "\n")

    def _lay_out(self, view: View) -> Span:
        """A view's noised blocks, after the clean ones that they see: the two copies of block-diffusion training."""
        noised = view.prompt + view.tokens
        grid = self.grid(len(view.prompt), view.block_size, view.block_ends)
        if not self.block_causal:
            return Span(noised, 0, grid)
        positions = view.positions or (0,)
        first, last = (len(view.prompt) + position for position in (positions[0], positions[-1]))
        clean = view.prompt + (view.clean or view.tokens)
        shared = grid.start(len(view.prompt))
        past: tuple[Span, ...] = ()
        for start, end, own in ((0, shared, grid.of_prompt), (shared, grid.start(last), grid)):
            if start < end:
                past += (Span(clean[start:end], start, own, past),)
        return Span(noised[grid.start(first) : grid.end(last)], grid.start(first), grid, past, is_noised=True)
