"""The two tasks of `curricula.py`. Neither has a domain or a column that tells a curriculum a problem's difficulty."""

import itertools
import json
from typing import ClassVar

import numpy as np
import torch
import transformers
from scipy import stats
from tokenizers import Tokenizer, models, pre_tokenizers

from etude.core.randomness import stream
from etude.core.records import Verdict
from etude.tasks.dataset import DatasetTask
from etude.tasks.named.reasoning_gym import ReasoningGym
from etude.tasks.tagged import tagged

WORDS, HELD_OUT = 200, 300
TOKENS = [*map(str, range(10)), *(f"w{word}" for word in range(WORDS)), "=", "<end>"]
MIXED = stats.beta.ppf((np.arange(WORDS) + 0.5) / WORDS, 0.75, 1)
"""How often the teacher gets each word right. Pass rates then spread like those that open-instruct fitted on DAPO."""
EVEN = np.full(WORDS, MIXED.mean())


class Translate(DatasetTask):
    """Two words into two digits, by a hidden table."""

    name: str = "translate"
    columns: ClassVar[tuple[str, ...]] = ("question", "answer")

    def question(self, row):
        return row["question"]

    def grade(self, completion, row):
        return Verdict.of(completion.split() == row["answer"].split())

    def pass_rates(self, model, tokenizer, problems):
        texts = [f"{problem.row['question']} {problem.row['answer']}" for problem in problems]
        return answer_logprobs(model, tokenizer(texts, return_tensors="pt").input_ids).exp()


def answer_logprobs(model, ids):
    return model(ids[:, :-1], logits_to_keep=2).logits.log_softmax(-1).gather(-1, ids[:, -2:, None]).sum((1, 2))


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def prepare_translate(folder, seed, reliability, pools):
    """Writes the rows and the starting model. No held-out pair of words is trained on, by the teacher or by RL."""
    random = stream(seed, "translate")
    right = random.integers(10, size=WORDS)
    wrong = (right + random.integers(1, 10, size=WORDS)) % 10
    held_out, seen = np.split(random.permutation(list(itertools.product(range(WORDS), repeat=2))), [HELD_OUT])
    for name, pairs in {"test": held_out, **{f"pool-{size}": seen[:size] for size in pools}}.items():
        rows = ({"question": f"w{a} w{b} =", "answer": f"{right[a]} {right[b]}"} for a, b in pairs)
        write_rows(folder / f"{name}.jsonl", rows)

    torch.manual_seed(seed)
    shape = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 4}
    special = {"bos_token_id": None, "eos_token_id": len(TOKENS) - 1}
    config = transformers.LlamaConfig(vocab_size=len(TOKENS), initializer_range=0.1, **shape, **special)
    model = transformers.LlamaForCausalLM(config)
    optimizer, steps = torch.optim.Adam(model.parameters(), fused=True), 1000
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 5e-3 * (1 - step / steps)
        pairs = random.choice(seen, 128)
        taught = np.where(random.random(pairs.shape) < reliability[pairs], right[pairs], wrong[pairs])
        ids = np.column_stack([pairs + 10, np.full(len(pairs), TOKENS.index("=")), taught])
        optimizer.zero_grad()
        (-answer_logprobs(model, torch.tensor(ids)).mean()).backward()
        optimizer.step()

    backend = Tokenizer(models.WordLevel({token: index for index, token in enumerate(TOKENS)}, "<end>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>").save_pretrained(folder / "model")
    model.save_pretrained(folder / "model")


OPENING, ANSWER_TOKENS = "The answer is", 5
DATASETS = [
    {"name": name, "domain": f"{name}-{place}", "weight": weight, "config": config}
    for place, (name, weight, config) in enumerate(
        [
            ("needle_haystack", 3, {"min_num_statements": 2, "max_num_statements": 3}),
            ("letter_counting", 2, {"min_words": 1, "max_words": 3}),
            ("chain_sum", 1, {"max_terms": 2, "max_digits": 2}),
            ("gcd", 1, {"max_value": 100}),
            ("products", 1, {"max_digits": 2}),
            ("lcm", 1, {"max_value": 60}),
            ("simple_equations", 1, {"max_terms": 2, "max_value": 12}),
            ("count_bits", 1, {"max_n": 5000}),
            ("chain_sum", 2, {"min_terms": 3, "max_terms": 4, "min_digits": 2, "max_digits": 3}),
            ("spell_backward", 2, {"max_word_len": 8}),
        ]
    )
]
GYM = {"dataset": DATASETS, "template": "{question}", "partial_credit": 0}


class ShortAnswers(ReasoningGym):
    """reasoning-gym as one domain. The reply is begun for the model, and its first line is the answer."""

    name: str = "short_answers"

    def question(self, row):
        return [{"role": "user", "content": super().question(row)}, {"role": "assistant", "content": OPENING}]

    def domain(self, row):
        return "gym"

    def assess(self, completion, row):
        return super().assess(tagged(completion.removeprefix(OPENING).strip().partition("\n")[0].rstrip(".")), row)

    def pass_rates(self, model, tokenizer, problems):
        """The chance of the answer as the row spells it, and then of an ending. Other spellings may pass too."""
        endings = tokenizer([".", "\n", tokenizer.eos_token], return_tensors="pt").input_ids[:, 0]
        rates = []
        for problem in problems:
            prompt = tokenizer.apply_chat_template(problem.prompt, continue_final_message=True).input_ids
            answer = tokenizer(f" {problem.row['answer']}").input_ids
            chances = model(torch.tensor([prompt + answer]), logits_to_keep=len(answer) + 1).logits[0].softmax(-1)
            ending = chances[-1, endings].sum() if len(answer) < ANSWER_TOKENS else len(answer) == ANSWER_TOKENS
            rates.append(chances[range(len(answer)), answer].prod() * ending)
        return torch.stack(rates)


def prepare_gym(folder, pool, held_out):
    task = ShortAnswers.parse({"name": f"{__name__}:ShortAnswers", "train_size": pool, "test_size": held_out, **GYM})
    write_rows(folder / f"pool-{pool}.jsonl", task.default_source("train"))
    write_rows(folder / "test.jsonl", task.default_source("test"))
