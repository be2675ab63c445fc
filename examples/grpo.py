"""GRPO on a causal language model: one process answers tasks, and this one learns from the groups of its answers.

pip install transformers
python examples/grpo.py tasks.jsonl --model distilbert/distilgpt2    # a line is {"question": ..., "answer": ...}
"""

import itertools
import multiprocessing
import re
import tempfile
from collections.abc import Iterator
from multiprocessing.synchronize import Semaphore
from pathlib import Path

import torch
from fastcore.script import CliError, call_parse
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from fastrl_lite import Ragged, StepBatch, StoreReader, SyncedPolicy
from fastrl_lite.stores import SQLExperienceStorage, SQLTaskStorage

GROUP, GROUPS_PER_UPDATE = 8, 2  # answers to each task, and tasks to each gradient step
PROMPT_TOKENS, ANSWER_TOKENS = 96, 12  # at most; a longer prompt keeps its start token and its end
CLIP = 0.2
PATIENCE_SECONDS = 120  # for one group


def reward(text: str, answer: str) -> float:
    """1 for ending on the answer's last number. A small model rarely does, so writing digits at all earns a little."""
    found, wanted = re.findall(r"\d+", text), re.findall(r"\d+", answer)
    is_right = bool(found) and found[-1:] == wanted[-1:]
    return is_right + sum(map(len, found)) / max(1, len(text))


def log_probs_of(model: nn.Module, tokens: torch.Tensor, mask: torch.Tensor, count: int) -> torch.Tensor:
    """The log-probabilities of the last `count` tokens of each row. Any padding is on the left."""
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    logits = model(tokens, attention_mask=mask, position_ids=positions, logits_to_keep=count + 1).logits
    return logits[:, -count - 1 : -1].log_softmax(-1).gather(2, tokens[:, -count:, None]).squeeze(2)


class Actor(nn.Module):
    """Samples a group of answers to one prompt. Each ends with its first `end` token, or at the limit."""

    def __init__(self, model: PreTrainedModel, end: int) -> None:
        super().__init__()
        self.model, self.end = model, end

    def forward(self, prompt: torch.Tensor) -> tuple[Ragged, dict[str, Ragged]]:
        # Not `generate`, whose sampling follows the model's own settings: these are the policy's log-probabilities.
        inputs, cache, drawn, drawn_log_probs = prompt.expand(GROUP, -1), None, [], []
        has_ended = torch.zeros(GROUP, 1, dtype=torch.bool)
        while len(drawn) < ANSWER_TOKENS and not has_ended.all():
            mask = torch.ones(GROUP, len(prompt) + len(drawn), dtype=torch.long)
            output = self.model(inputs, attention_mask=mask, past_key_values=cache, use_cache=True, logits_to_keep=1)
            choices, cache = output.logits[:, -1].log_softmax(-1), output.past_key_values
            inputs = torch.multinomial(choices.exp(), 1)
            has_ended |= inputs == self.end
            drawn.append(inputs)
            drawn_log_probs.append(choices.gather(1, inputs))
        tokens, log_probs = torch.cat(drawn, 1), torch.cat(drawn_log_probs, 1)
        is_end = tokens == self.end
        is_real = is_end.cumsum(1) == is_end  # no end comes before it
        answers, log_probs = (Ragged.from_values(padded[is_real], is_real.sum(1)) for padded in (tokens, log_probs))
        return answers, {"log_probs": log_probs}


def generate(
    policy: SyncedPolicy,
    tokenizer: PreTrainedTokenizerBase,
    tasks: SQLTaskStorage,
    rollouts: SQLExperienceStorage,
    room: Semaphore,
    seed: int,
) -> None:
    """Write a group of rows for each task, over and over. `room` keeps it within one update of the trainer."""
    torch.manual_seed(seed)
    torch.set_num_threads(1)  # the trainer needs the other cores
    endless_tasks = (task for _ in itertools.count() for (task,) in tasks.scan(1))
    for group, task in enumerate(endless_tasks):
        room.acquire()
        text = f"{task['question']}\nAnswer:"
        prompt = torch.tensor(tokenizer(text, truncation=True, max_length=PROMPT_TOKENS).input_ids)
        answers, extras = policy(prompt)
        texts = [tokenizer.decode(answer, skip_special_tokens=True) for answer in answers]
        rollouts.write(
            {
                "group": [group] * GROUP,
                "tokens": Ragged([torch.cat([prompt, answer]) for answer in answers]),
                "log_probs": extras["log_probs"],  # of the answer's tokens alone
                "text": texts,
                "reward": [reward(text, str(task["answer"])) for text in texts],
                "model_version": [extras["model_version"]] * GROUP,
            }
        )


def with_advantages(group: StepBatch) -> StepBatch:
    """The other answers to the same task are the baseline, so GRPO needs no critic."""
    return group.replace(advantage=(group.reward - group.reward.mean()) / (group.reward.std() + 1e-6))


def learn(rows: StepBatch, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    batch = rows.pad(side="left")  # so every answer ends in the last column, in both fields
    log_probs = log_probs_of(model, batch.tokens, batch.tokens_mask, batch.log_probs.shape[1])
    ratio = torch.where(batch.log_probs_mask, log_probs - batch.log_probs, 0).exp()
    advantage = batch.advantage[:, None]
    gain = torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
    optimizer.zero_grad()
    (-gain[batch.log_probs_mask].mean()).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()


def train(task_file: Path, name: str, updates: int, learning_rate: float, seed: int) -> Iterator[StepBatch]:
    """Yields the rows of each update, once it is made."""
    tokenizer = AutoTokenizer.from_pretrained(name, truncation_side="left")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()  # dropout would blur the ratios
    optimizer = torch.optim.Adam(model.parameters(), learning_rate)
    policy = SyncedPolicy(Actor(model, tokenizer.eos_token_id))
    spawn = multiprocessing.get_context("spawn")  # a fork is not safe once a model has been loaded, or CUDA started
    room = spawn.Semaphore(2 * GROUPS_PER_UPDATE)
    with (
        tempfile.TemporaryDirectory() as directory,
        SQLTaskStorage.load_from_dataset(task_file, Path(directory) / "run.db") as tasks,
        SQLExperienceStorage(Path(directory) / "run.db") as rollouts,
    ):
        if not all({"question", "answer"} <= task.keys() for task in next(tasks.scan(1000), [{}])):
            raise CliError(f"{task_file} needs tasks that each have a question and an answer")
        generator = spawn.Process(target=generate, args=(policy, tokenizer, tasks, rollouts, room, seed), daemon=True)
        generator.start()
        try:
            groups = iter(StoreReader(rollouts, GROUP, timeout=PATIENCE_SECONDS).group_rows("group", GROUP))
            for _ in range(updates):
                taken = [with_advantages(group) for group in itertools.islice(groups, GROUPS_PER_UPDATE)]
                if len(taken) < GROUPS_PER_UPDATE:
                    raise CliError("the generator has stopped writing")
                learn(rows := StepBatch.cat(taken), model, optimizer)
                policy.publish()
                for _ in taken:
                    room.release()
                yield rows
        finally:
            generator.kill()  # which the store survives
            generator.join()


@call_parse
def main(
    tasks: Path,  # A JSON Lines file with a question and an answer in each line
    model: str = "distilbert/distilgpt2",  # A causal model on the Hugging Face hub, or a folder that holds one
    updates: int = 40,
    learning_rate: float = 2e-5,
    seed: int = 0,
) -> None:
    """Train a language model with GRPO."""
    for update, rows in enumerate(train(tasks, model, updates, learning_rate, seed), 1):
        print(f"update {update:3}: mean reward {rows.reward.mean():.3f}, as in {rows.text[0]!r}", flush=True)
