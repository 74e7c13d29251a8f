"""Episodes under the chat templates that models really have."""

import asyncio
import itertools

import pytest
from trl import chat_template_utils

from etude.core.environment import Call, Reply, Transcript
from etude.core.errors import EtudeError
from etude.core.records import Completion
from etude.rollout.conversation import EpisodeFormat
from etude.rollout.tool_formats import UNREADABLE
from tests.rollout import scripted, templates
from tests.rollout.test_turns import Echo, echo

FORMATS = {
    "hermes": ("qwen2_5", "qwen3", "qwen3_vl", "qwen3_thinking_2507"),
    "qwen3_xml": ("qwen3_5_think", "qwen3_coder", "nemotron_3_nano"),
    "glm": ("glm4moe", "glm4_7", "laguna"),
    "llama": ("llama3_1", "llama3_2"),
    "mistral": ("mistral_medium_3_5",),
    "harmony": ("gptoss",),
    "plain": ("gemma3", "phi3", "llama3", "olmo3_think", "smollm2"),
}
IN_PARTS = ("idefics", "llava", "smolvlm")
QUESTION = {"role": "user", "content": "Go."}
TURNS = "{% for m in messages %}<|open|>{{ m.role }}\n{{ m.content }}<|close|>{% endfor %}"


def play(renderer, replies):
    return asyncio.run(scripted.episode(Echo(), replies, using=renderer))


def runs(tokenizer, rollout):
    """The text of each reply and of what stands between them, in turn."""
    pairs = itertools.groupby(zip(rollout.tokens, rollout.sampled, strict=True), lambda pair: pair[1])
    return [tokenizer.decode([token for token, _ in run]) for _, run in pairs]


@pytest.mark.parametrize("name", templates.NAMES)
def test_every_template_that_trl_ships(name):
    tokenizer, renderer = templates.model(name)
    assert renderer.tool_format == next((own for own in FORMATS if name in FORMATS[own]), renderer.tool_format)
    episode_format = EpisodeFormat(renderer, Echo())

    def rendered(*messages):
        if name.startswith(IN_PARTS):
            messages = [{**own, "content": [{"type": "text", "text": own["content"]}]} for own in messages]
        return tokenizer.apply_chat_template([*messages], tokenize=False, add_generation_prompt=True)

    # A reply that was cut off is followed by all that the template writes, from its closing on.
    cut = tuple(tokenizer.encode("Hmm.", add_special_tokens=False))
    rollout = play(renderer, [echo("first"), echo("second"), cut, "yes"])
    _, one, _, two, _, three, _ = runs(tokenizer, rollout)
    expected = rendered(QUESTION, Reply("Hmm.").message(), {"role": "user", "content": "Go on."}).partition("Hmm.")[2]
    assert expected.removesuffix(three).strip() in ("", "<|end_message|>")
    assert rollout.verdict.correct

    # Each result follows the token that the model stopped at, as the template has it.
    assert (one.count("first"), two.count("second"), two.count("first")) == (1, 1, 0)
    if episode_format.format.is_native:
        result = {"role": "tool", "name": "echo", "content": "first"}
        stop = tokenizer.decode(episode_format.write(echo("first").message())[-1:])
        assert rendered(QUESTION, echo("first").message(), result).endswith(stop + one)

    # A prompt with calls and results in it loses neither, and one that ends in a begun reply is left open.
    history = [QUESTION, echo("asked").message(), {"role": "tool", "content": "told"}, Reply("So,").message()]
    opening = tokenizer.decode(EpisodeFormat(renderer).opening([*history, QUESTION, Reply("It is:\n").message()]))
    assert "asked" in opening
    assert "told" in opening
    assert opening.endswith("It is:\n")


@pytest.mark.parametrize(
    ("name", "stop", "following"),
    [
        ("glm4moe", "<|observation|>", "\n<tool_response>"),
        ("glm4moe", "<|user|>", "<|observation|>\n<tool_response>"),
        ("llama3_1", "<|eom_id|>", "<|start_header_id|>ipython"),
        ("qwen3", "</s>", "<|im_end|>\n<|im_start|>user"),
        ("olmo3_instruct", "<|im_end|>", "\n<|im_start|>user"),
        ("olmo3_instruct", "</s>", "<|im_end|>\n<|im_start|>user"),
    ],
)
def test_a_reply_is_closed_once_whichever_token_it_stopped_at(name, stop, following):
    tokenizer = templates.tokenizer(templates.source(name))
    renderer = templates.renderer(tokenizer, [stop])
    reply = (*EpisodeFormat(renderer, Echo()).write(echo("a").message())[:-1], tokenizer.convert_tokens_to_ids(stop))
    assert runs(tokenizer, play(renderer, [reply, "yes"]))[1].startswith(following)


def test_a_template_that_ends_a_finished_chat_with_a_second_closing_keeps_the_result():
    template = TURNS + "{{ '<|open|>assistant\n' if add_generation_prompt else eos_token }}"
    tokenizer = templates.tokenizer(template, eos="<|close|>")
    rollout = play(templates.renderer(tokenizer), [echo("abc"), "yes"])
    assert runs(tokenizer, rollout)[1] == "<|open|>user\nabc<|close|><|open|>assistant\n"


def test_a_template_that_drops_results_is_not_played_in_its_own_format():
    dropping = scripted.TEMPLATE.replace("+ message.content +", "+")
    assert templates.renderer(templates.tokenizer(dropping)).tool_format == "plain"
    with pytest.raises(EtudeError, match=r"never see a tool's result\. Set model\.tool_format=plain"):
        EpisodeFormat(templates.renderer(templates.tokenizer(dropping), tool_format="hermes"), Echo())


def test_a_template_that_shows_only_one_of_several_results_is_not_played_in_its_own_format():
    dropping = scripted.TEMPLATE.replace("+ message.content +", "+ (message.content if loop.last else '') +")
    assert templates.renderer(templates.tokenizer(dropping)).tool_format == "plain"


@pytest.mark.parametrize(
    ("template", "settings"),
    [(TURNS.replace("in messages", "in messages[:2]"), {}), (TURNS, {"chat": False})],
    ids=["one exchange", "no template"],
)
def test_a_model_that_would_never_see_a_result_is_refused_before_it_samples(template, settings):
    renderer = templates.renderer(templates.tokenizer(template), **settings)
    with pytest.raises(EtudeError, match="several turns"):
        EpisodeFormat(renderer, Echo())
    assert EpisodeFormat(renderer).opening("Go.")


@pytest.mark.parametrize(
    ("name", "schema"),
    [("gemma4", "gemma4_template"), ("gemma4_v7", "gemma4_template"), ("lfm2_2_5", "lfm2_2_5_template")],
)
def test_calls_are_read_by_the_tokenizers_own_response_template(name, schema):
    tokenizer = templates.tokenizer(templates.source(name), response_template=getattr(chat_template_utils, schema))
    renderer = templates.renderer(tokenizer, ["<|tool_response>"] * name.startswith("gemma"))
    rollout = play(renderer, [echo("first", "second"), "yes"])
    assert renderer.tool_format == "response_template"
    assert rollout.extra(Transcript).messages[0] == echo("first", "second").message()
    assert "first" in runs(tokenizer, rollout)[1]
    assert "second" in runs(tokenizer, rollout)[1]

    episode_format = EpisodeFormat(renderer, Echo())
    text = renderer.decode(episode_format.write(echo("rm -r a/b").message()))
    assert episode_format.read(Completion(text, starts_in_reasoning=True)).calls == ()
    assert all(
        episode_format.read(Completion(text[:end], ended=False)).calls in ((), [UNREADABLE]) for end in range(len(text))
    )


@pytest.mark.parametrize(
    ("name", "message", "written"),
    [
        ("qwen3", {"content": "7"}, "7<|im_end|>"),
        ("qwen3", {"content": "7", "reasoning_content": "Hm."}, "<think>\nHm.\n</think>\n\n7<|im_end|>"),
        ("qwen3_5_think", {"content": "7"}, "</think>\n\n7<|im_end|>"),
        ("qwen3_5_think", {"content": "7", "reasoning_content": "Hm."}, "Hm.\n</think>\n\n7<|im_end|>"),
        (
            "deepseek_r1_distill",
            {"content": "<think>\nHm.</think>7"},
            "Hm.</think>7<\uff5cend\u2581of\u2581sentence\uff5c>",
        ),
        ("gptoss", {"content": "7"}, "<|channel|>final<|message|>7<|return|>"),
        (
            "gptoss",
            Reply("", [Call("f", {})]).message(),
            " to=functions.f<|channel|>commentary json<|message|>{}<|call|>",
        ),
    ],
)
def test_a_worked_reply_is_taught_as_the_model_would_write_it(name, message, written):
    tokenizer, renderer = templates.model(name)
    assert tokenizer.decode(EpisodeFormat(renderer).worked([{"role": "assistant", **message}])[0]) == written


def test_calls_that_a_template_would_lose_are_not_taught():
    with pytest.raises(EtudeError, match="calls of echo, echo"):
        EpisodeFormat(templates.model("gptoss")[1], Echo()).worked([echo("a", "b").message()])


def test_only_the_last_worked_reply_ends_as_a_last_reply_does():
    tokenizer, renderer = templates.model("olmo3_instruct")
    chat = [QUESTION, Reply("a").message(), QUESTION, Reply("b").message()]
    episode_format = EpisodeFormat(renderer)
    tokens = episode_format.opening(chat[:1]) + episode_format.worked(chat[1:])[0]
    assert tokenizer.decode(tokens) == tokenizer.apply_chat_template(chat, tokenize=False)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "deepseek_r1_distill"])
def test_reasoning_that_the_prompt_began_is_opened_once(name):
    tokenizer, renderer = templates.model(name)
    opening = tokenizer.decode(EpisodeFormat(renderer).opening([QUESTION, Reply("<think>\nFirst,").message()]))
    assert opening.endswith("<think>\nFirst,")
    assert opening.count("think>") == 1
