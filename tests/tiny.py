"""Tiny real models with random weights, and a tokenizer of one token per character."""

import asyncio
import string

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, processors

from etude.core.decoding import Decoding
from etude.core.protocols import Request
from etude.core.records import Draw, Group, Problem, Rollout, Segment, Verdict
from etude.core.views import View
from etude.models.loading import load_policy
from etude.models.settings import ModelSettings

SPECIAL = ["<s>", "</s>", "<end>", "<unk>"]
BOS, EOS, END_OF_TURN = 0, 1, 2
CHARACTERS = string.ascii_lowercase + string.digits + " \n:?.+-="
VOCABULARY = len(SPECIAL) + len(CHARACTERS)
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)

_COMMON = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 256,
}
_WINDOWED = {**_COMMON, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
SHARING = {
    "llama": _COMMON,
    "qwen3": _COMMON,
    "qwen3_moe": {**_COMMON, **_EXPERTS},
    "gemma2": {**_WINDOWED, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 4},
    "gemma3_text": _WINDOWED,
    "granite": {**_COMMON, "logits_scaling": 3.0},
    "opt": {"hidden_size": 32, "ffn_dim": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "init_std": 0.2},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 256},
}
SEPARATE = {
    "qwen3_5_moe_text": {
        **_COMMON,
        **_EXPERTS,
        "head_dim": 32,
        "shared_expert_intermediate_size": 16,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "lfm2": {**_COMMON, "layer_types": ["conv", "full_attention"]},
    "falcon": {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "alibi": True},
    "llama4_text": {**_COMMON, "intermediate_size_mlp": 48, "num_local_experts": 2, "attention_chunk_size": 8},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
}


def tokenizer(template=TEMPLATE):
    vocabulary = {token: index for index, token in enumerate([*SPECIAL, *CHARACTERS])}
    backend = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    backend.decoder = decoders.Fuse()
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    backend.add_special_tokens(SPECIAL)
    names = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **names)


def save_model(folder, kind="llama", dtype=torch.float32, **changes):
    settings = {"vocab_size": VOCABULARY, "initializer_range": 0.2, **(SHARING | SEPARATE)[kind], **changes}
    config = transformers.AutoConfig.for_model(kind, bos_token_id=BOS, eos_token_id=EOS, pad_token_id=EOS, **settings)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def policy(name, **settings):
    return load_policy(ModelSettings.parse({"name": name, "device": "cpu", "dtype": "float32", **settings}))


def nudge(policy, size=0.05):
    """Moves every trained weight, so that an adapter is no longer zero."""
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for weight in policy.trained.values():
            weight += size * torch.randn(weight.shape, generator=generator).to(weight.device)
    return policy


def plain_model(name):
    """As transformers runs it, but with the soft cap that 5.17's default attention leaves out."""
    has_cap = getattr(transformers.AutoConfig.from_pretrained(name), "attn_logit_softcapping", None)
    return transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager" if has_cap else None)


def plain_logprobs(model, prompt, tokens, temperature=1.0):
    """The reference for every fast path: one row alone through the whole model."""
    logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    return (logits.float() / temperature).log_softmax(-1).gather(-1, torch.tensor(tokens)[:, None]).squeeze(-1)


def view(prompt, tokens, **options):
    return View(prompt, tokens, tuple(range(len(tokens))), tokens, **options)


def sample(sampler, prompts, seeds=None, **decoding):
    async def together():
        requests = map(Request, prompts, [Decoding(**decoding)] * len(prompts), seeds or range(len(prompts)))
        return await asyncio.gather(*map(sampler.sample, requests))

    return asyncio.run(together())


def segment(tokens=(5, 6), prompt=(4,), **fields):
    size = len(tokens)
    defaults = {"sampled": [True] * size, "trained": [True] * size, "logprobs": [-1.0] * size, "versions": [0] * size}
    return Segment(prompt, tokens, **defaults | fields)


def rollout(reward=0.0, tokens=(5, 6), prompt=(4,), *, text="", verdict=None, passes=0, **fields):
    """Of one segment, which takes the other `fields`."""
    only = segment(tokens, prompt, **fields)
    return Rollout([only], only.finish, text, verdict or Verdict(reward >= 1, reward), passes)


def group(rollouts, draw=0):
    rollouts = [each if isinstance(each, Rollout) else rollout(each) for each in rollouts]
    return Group(Draw(draw, 0), Problem("problem", "test", "?", {}), rollouts)
