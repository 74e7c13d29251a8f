"""Starting from someone's adapter gives the model that peft gives, or a refusal that names the cause."""

import functools
import json
import tempfile
from pathlib import Path

import peft
import pytest
import torch
from hypothesis import Phase, example, given, reject, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer

import etude
from etude.core.errors import EtudeError
from etude.core.views import Parameters
from etude.learner.learner import Learner
from etude.learner.optimizer import OptimizerSettings
from etude.models.loading import load_policy
from etude.models.settings import InferenceSettings
from etude.objectives.terms import Loss, Term
from etude.training.exporting import export
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

FORM = {"rank": 4, "alpha": 8}
TOKENS = (9, 7, 30, 5, 12, 20)
CHECKPOINTS = Path(__file__).parents[1] / "fixtures/checkpoints"

INITS = [True, False, "gaussian", "orthogonal", "pissa", "olora", "mica", "nora"]
TARGETS = [
    "all-linear",
    ["q_proj", "v_proj"],
    r".*\.(o|up)_proj",
    ["q_proj", "lm_head"],
    ["q_proj", "embed_tokens"],
    ["q_proj", "embed_tokens", "lm_head"],
]
OPTIONS = [
    {"use_rslora": True},
    {"use_dora": True},
    {"lora_alpha": 2.5},
    {"lora_dropout": 0.5},
    {"rank_pattern": {"q_proj": 2}},
    {"alpha_pattern": {"q_proj": 3}},
    {"bias": "all"},
    {"bias": "lora_only"},
    {"exclude_modules": ["model.layers.0.self_attn.q_proj"]},
    {"modules_to_save": ["norm"]},
    {"modules_to_save": ["lm_head"]},
    {"modules_to_save": ["embed_tokens"]},
    {"modules_to_save": ["embed_tokens", "lm_head"]},
    {"trainable_token_indices": [7, 30]},
    {"ensure_weight_tying": True},
]
SPECIAL = [
    {"target_modules": ["q_proj"], "layers_to_transform": 0},
    {"target_modules": ["q_proj"], "lora_bias": True},
    {"target_modules": ["q_proj"], "kasa_config": peft.KasaConfig()},
    {"target_modules": ["q_proj"], "velora_config": peft.VeloraConfig()},
    {"target_modules": ["q_proj"], "monteclora_config": peft.MontecloraConfig()},
    {"target_modules": ["q_proj"], "use_bdlora": peft.BdLoraConfig(target_modules_bd_a=["q_proj"], nblocks=2)},
    {"target_modules": ["q_proj"], "init_lora_weights": "eva"},
    {"target_modules": ["q_proj", "embed_tokens"], "ensure_weight_tying": True},
    {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    def save(tied=False, kind="llama"):
        return tiny.save_model(tmp_path_factory.mktemp("base"), kind, tie_word_embeddings=tied, attention_bias=True)

    return functools.cache(save)


def lora(**options):
    return peft.LoraConfig(task_type="CAUSAL_LM", **{"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | options)


def save_adapter(folder, base, config, resize=0, **saving):
    """The model as its author had it, after training."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module, tokenizer = AutoModelForCausalLM.from_pretrained(base), tiny.tokenizer()
        if resize:
            tokenizer.add_tokens(["<plan>"] * (resize > 0))
            module.resize_token_embeddings(tiny.VOCABULARY + resize, mean_resizing=False)
        adapted = peft.get_peft_model(module, config).eval()
        for weight in adapted.parameters():
            weight.data += 0.05 * torch.randn_like(weight) * weight.requires_grad
    adapted.save_pretrained(folder, **saving)
    tokenizer.save_pretrained(folder)
    return adapted


def reloaded(folder, base, resize):
    module = AutoModelForCausalLM.from_pretrained(base)
    module.resize_token_embeddings(tiny.VOCABULARY + resize, mean_resizing=False)
    return peft.PeftModel.from_pretrained(module, folder, strict_adapter_check="ignore")


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)


def check_through_training(folder, adapted, trained):
    """Loads the adapter to sample and to train, takes a step, and reloads and exports what it saved."""
    view = tiny.view((0, 5), (*TOKENS, adapted.config.vocab_size - 1, 6))
    expected = tiny.plain_logprobs(adapted, view.prompt, view.tokens).detach()
    opened = load_policy(InferenceSettings(name=str(folder), device="cpu", dtype="float32"))
    assert_same(opened.score([view])[0].logprobs, expected)

    policy, seen = tiny.policy(str(folder), lora=trained), []
    views = [view, view.under(Parameters.REFERENCE)]

    def loss(scores):
        seen.append([scores[each].logprobs.detach() for each in views])
        return Loss(scores[view].logprobs.sum(), 1)

    Learner(policy, OptimizerSettings(), None, policy.copy_weights()).learn([[Term(views, loss)]] * 2, 1e-3)
    (first, _), (moved, reference) = seen
    assert_same([first, reference], [expected, expected])
    assert (moved - expected).abs().max() > 1e-3

    policy.save(folder / "saved")
    final = policy.score([view])[0].logprobs
    if trained:
        assert_same(tiny.policy(str(folder / "saved"), lora=trained).score([view])[0].logprobs, final)
        export(folder / "saved", folder / "out", checkpoint=None, dtype="float32", adapter=False)
    exported = AutoModelForCausalLM.from_pretrained(folder / ("out" if trained else "saved"))
    assert_same(tiny.plain_logprobs(exported, view.prompt, view.tokens), final)
    return exported


@settings(max_examples=12, phases=[Phase.explicit, Phase.generate])
@given(
    tied=st.booleans(),
    init=st.sampled_from(INITS),
    targets=st.sampled_from(TARGETS),
    options=st.lists(st.sampled_from(OPTIONS), max_size=3),
    resize=st.sampled_from([0, 0, 1, 8, -2]),
    trained=st.sampled_from([FORM, False]),
)
@example(tied=False, init="pissa", targets="all-linear", options=[], resize=0, trained=FORM)
@example(tied=False, init="olora", targets="all-linear", options=[], resize=0, trained=FORM)
@example(tied=True, init=True, targets=["q_proj", "lm_head"], options=[], resize=0, trained=FORM)
@example(tied=True, init=True, targets=["lm_head"], options=[{"trainable_token_indices": [7]}], resize=-2, trained=FORM)
@example(tied=False, init="pissa", targets=["embed_tokens", "lm_head"], options=[], resize=8, trained=FORM)
@example(tied=True, init=True, targets="all-linear", options=[], resize=1, trained=FORM)
def test_any_lora_stays_the_model_that_peft_gives(base, tied, init, targets, options, resize, trained):
    options = {key: value for option in options for key, value in option.items()}
    with tempfile.TemporaryDirectory() as folder:
        try:
            config = lora(init_lora_weights=init, target_modules=targets, **options)
            adapted = save_adapter(folder, base(tied), config, resize)
            logits = adapted(tokens := torch.tensor([[*TOKENS, tiny.VOCABULARY + resize - 1]])).logits
        except (ValueError, TypeError, AttributeError):
            reject()  # peft itself does not allow these together
        if resize > 0 and not reloaded(folder, base(tied), resize)(tokens).logits.allclose(logits, atol=1e-3):
            # Under some options, peft does not save all the new rows.
            with pytest.raises(EtudeError, match="lacks their embeddings"):
                tiny.policy(folder, lora=trained)
        elif {"lora_A", "token_adapter"} <= {name.rpartition(".")[2] for name, _ in adapted.lm_head.named_modules()}:
            with pytest.raises(EtudeError, match=r"adapts lm_head.* in two ways"):
                tiny.policy(folder, lora=trained)
        else:
            check_through_training(Path(folder), adapted, trained)


@pytest.mark.parametrize("options", SPECIAL, ids=lambda options: list(options)[-1])
def test_rarer_options_do_too(base, tmp_path, options):
    check_through_training(tmp_path, save_adapter(tmp_path, base(True), lora(**options)), FORM)


def test_so_do_adapters_on_fused_experts_and_of_other_methods(base, tmp_path):
    experts = lora(target_modules=["q_proj"], target_parameters=["mlp.experts.gate_up_proj", "mlp.experts.down_proj"])
    for name, kind, config in (
        ("experts", "qwen3_moe", experts),
        ("ia3", "llama", peft.IA3Config(task_type="CAUSAL_LM")),
    ):
        check_through_training(tmp_path / name, save_adapter(tmp_path / name, base(kind=kind), config), FORM)


@pytest.mark.parametrize(
    ("options", "is_tied"),
    [({"use_dora": True}, True), ({"trainable_token_indices": [7]}, True), ({"modules_to_save": ["lm_head"]}, False)],
)
def test_a_head_stays_tied_unless_the_adapter_parts_it_from_the_embeddings(base, tmp_path, options, is_tied):
    exported = check_through_training(tmp_path, save_adapter(tmp_path, base(True), lora(**options)), False)
    assert (
        exported.config.tie_word_embeddings
        == (exported.lm_head.weight is exported.model.embed_tokens.weight)
        == is_tied
    )


def test_a_plain_adapter_goes_on_training_as_itself(base, tmp_path):
    save_adapter(tmp_path, base(), lora(lora_dropout=0.1, init_lora_weights="gaussian"))
    assert tiny.policy(str(tmp_path), lora=FORM).adapter.active_peft_config.base_model_name_or_path == base()


def test_new_tokens_need_no_more_than_their_own_rows(base, tmp_path):
    config = lora(trainable_token_indices=[tiny.VOCABULARY])
    check_through_training(tmp_path, save_adapter(tmp_path, base(True), config, 1, save_embedding_layers=False), FORM)


def test_a_run_on_added_tokens_resumes_and_exports_them(base, recipe, tmp_path):
    adapted = save_adapter(tmp_path / "adapter", base(True), lora(modules_to_save=["embed_tokens", "lm_head"]), 1)
    given = {"model": {"name": str(tmp_path / "adapter"), "dtype": "bfloat16"}, "eval": False, "out": tmp_path / "run"}
    for steps in (1, 2):
        run = etude.train(recipe, steps=steps, reward=lambda completion, row: 0, objective={"kl": True}, **given)
    assert [step["kl"] for step in run.metrics] == [0, 0]
    run.export(tmp_path / "out")
    tokens = AutoTokenizer.from_pretrained(tmp_path / "out")("a<plan>b", return_tensors="pt").input_ids
    assert tiny.VOCABULARY in tokens
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path / "out")(tokens).logits, adapted(tokens).logits)
    with pytest.raises(EtudeError, match="rests on another"):
        run.export(tmp_path / "alone", adapter=True)


@pytest.mark.parametrize(
    ("config", "resize", "message"),
    [
        (lora(init_lora_weights="pissa_niter_2"), 0, "pissa_niter_2"),
        (lora(alora_invocation_tokens=[7]), 0, "alora_invocation_tokens"),
        (lora(layer_replication=[(0, 2), (1, 2)]), 0, "layer_replication"),
        (lora(target_modules=["up_proj"], lora_bias=True), 0, "lora_bias"),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), 0, "learns a prompt"),
        (lora(), 1, "lacks their embeddings"),
        (lora(trainable_token_indices=[tiny.VOCABULARY]), 1, "lacks their embeddings"),  # for the untied head
    ],
)
def test_what_cannot_be_exact_is_refused_by_name(base, tmp_path, config, resize, message):
    save_adapter(tmp_path, base(), config, resize, save_embedding_layers=False)
    with pytest.raises(EtudeError, match=message):
        tiny.policy(str(tmp_path), lora=FORM)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *(({"init_lora_weights": init}, init) for init in ("corda", "astra", "lora_ga")),
        ({"init_lora_weights": "loftq", "loftq_config": {"loftq_bits": 4, "loftq_iter": 1}}, "loftq"),
        ({"target_modules": ["q_proj"]}, "does not fit its base model, at .*_proj"),
        ({"r": 2}, "size mismatch"),
        ({"base_model_name_or_path": str(CHECKPOINTS / "dream")}, "peft cannot apply it"),
    ],
)
def test_so_is_an_adapter_that_does_not_fit_its_base(base, tmp_path, changes, message):
    save_adapter(tmp_path, base(), lora())
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    with pytest.raises(EtudeError, match=message):
        tiny.policy(str(tmp_path))
