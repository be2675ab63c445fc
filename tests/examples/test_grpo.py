"""examples/grpo.py raises the reward of a tiny model that is built here."""

import importlib
import json
from pathlib import Path

import pytest
import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def grpo(monkeypatch):
    """As a module, which its spawned generator can import too."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module("grpo")


@pytest.fixture
def run(tmp_path, grpo):
    vocabulary = {
        token: number
        for number, token in enumerate(["<end>", "<start>", *"abcdefghijklmnopqrstuvwxyz +?:\n0123456789"])
    }
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "?"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Split(Regex("."), "isolated"), decoders.Fuse()
    tokenizer.post_processor = processors.TemplateProcessing("<start> $A", special_tokens=[("<start>", 1)])
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(tmp_path)
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=len(vocabulary), n_embd=16, n_layer=1, n_head=1, bos_token_id=1, eos_token_id=0)
    model = GPT2LMHeadModel(config)
    model.generation_config.suppress_tokens = [vocabulary[digit] for digit in "0123456789"]  # which must not be heeded
    model.save_pretrained(tmp_path)
    tasks = [{"question": f"what is {10**n} + 1?", "answer": str(10**n + 1)} for n in range(5)]
    tasks[1]["question"] = "long " * 30 + tasks[1]["question"]
    (tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, tasks)))
    return lambda updates, rate: list(grpo.train(tmp_path / "tasks.jsonl", str(tmp_path), updates, rate, seed=0))


def test_the_reward_rises(run):
    updates = run(30, 1e-2)
    first, last = (torch.cat([rows.reward for rows in part]).mean() for part in (updates[:2], updates[-5:]))
    assert first < 0.4 and last > 0.8
    assert all(version - 1 <= rows.model_version.min() for version, rows in enumerate(updates))


def test_padded_rows_give_the_generators_log_probabilities(run, tmp_path, grpo):
    (rows,) = run(1, 0)
    batch = rows.pad(side="left")
    assert {int(tokens[0]) for tokens in rows.tokens} == {1} and rows.tokens.lengths.max() > grpo.PROMPT_TOKENS
    assert len(set(rows.tokens.lengths.tolist())) > 2 and not batch.log_probs_mask.all()
    model = GPT2LMHeadModel.from_pretrained(tmp_path).eval()
    again = grpo.log_probs_of(model, batch.tokens, batch.tokens_mask, batch.log_probs.shape[1])
    torch.testing.assert_close(again[batch.log_probs_mask], rows.log_probs.values)
