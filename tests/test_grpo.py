"""examples/grpo.py raises the reward of a tiny model that is built here."""

import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

grpo = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "examples" / "grpo.py")))


@pytest.fixture
def run(tmp_path):
    vocabulary = {
        token: number for number, token in enumerate(["<end>", *"abcdefghijklmnopqrstuvwxyz +?:\n0123456789"])
    }
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "?"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Split(Regex("."), "isolated"), decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(tmp_path)
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=len(vocabulary), n_embd=16, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    GPT2LMHeadModel(config).save_pretrained(tmp_path)
    tasks = [{"question": f"what is {10**n} + 1?", "answer": str(10**n + 1)} for n in range(5)]
    (tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, tasks)))
    return lambda updates, rate: list(grpo.train(tmp_path / "tasks.jsonl", str(tmp_path), updates, rate, seed=0))


def test_the_reward_rises(run):
    updates = run(30, 1e-2)
    first, last = (torch.cat([rows.reward for rows in part]).mean() for part in (updates[:2], updates[-5:]))
    assert first < 0.4 and last > 0.8
    assert all(version - 1 <= rows.model_version.min() for version, rows in enumerate(updates))


def test_padded_rows_give_the_generators_log_probabilities(run, tmp_path):
    (rows,) = run(1, 0)
    batch = rows.pad(side="left")
    assert len(set(rows.tokens.lengths.tolist())) > 2 and not batch.log_probs_mask.all()
    model = GPT2LMHeadModel.from_pretrained(tmp_path).eval()
    again = grpo.log_probs_of(model, batch.tokens, batch.tokens_mask, batch.log_probs.shape[1])
    torch.testing.assert_close(again[batch.log_probs_mask], rows.log_probs.values)
