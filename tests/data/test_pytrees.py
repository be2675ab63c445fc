import logging

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.utils import _pytree as pytree
from toy_envs import assert_same_rows

from fastrl_lite import Ragged, ReplayBuffer, SimpleStep, StepBatch, VectorStepper, data_loader

needs_tracing = pytest.mark.skipif(torch.__version__ < "2.13", reason="older releases of torch cannot trace batches")


def rich_batch(seed=0):
    """Packed, as a buffer gives it, with nested, ragged and text fields."""
    numbers = torch.rand(3, 5, generator=torch.Generator().manual_seed(seed))
    columns = {"state": {"arm": numbers.T, "hand": (numbers[0],)}, "reward": numbers[1], "bonus": numbers[2]}
    columns |= {"tokens": Ragged([[1, 2], [3], [], [seed], [5]]), "task": list("abcde")}
    return StepBatch.stack(StepBatch(columns))


def merged_batch():
    return StepBatch.cat(VectorStepper("CartPole-v1", seed=0, n=40).nstep(3).firstlast(0.9))


def cloned(tree):
    return pytree.tree_map_only(torch.Tensor, torch.clone, tree)


def test_keys_and_items_give_the_columns():
    batch = rich_batch()
    assert list(batch.keys()) == [name for name, _ in batch.items()] == ["state", "reward", "bonus", "tokens", "task"]
    assert all(column is batch[name] for name, column in batch.items())


def test_a_round_trip_keeps_all_that_rows_are():
    batch = rich_batch()
    assert list(cloned(batch)) == list(batch)
    assert cloned(batch.tokens).tolist() == batch.tokens.tolist()
    assert list(StepBatch.stack(map(cloned, batch))) == list(batch)  # a step's tokens are still ragged

    merged = merged_batch().drop("discount")
    assert cloned(merged).merged_gamma == cloned(merged[0]).merged_gamma == 0.9
    assert cloned(torch.utils.data.default_collate(list(merged))).is_collated


def test_a_map_may_change_the_rows_or_put_anything_at_the_leaves():
    batch = merged_batch()
    assert_same_rows(pytree.tree_map(lambda column: column[:7], batch), batch[:7])
    assert_same_rows(pytree.tree_map(lambda *parts: torch.cat(parts), batch[:7], batch[7:]), batch)
    assert pytree.tree_map(lambda column: column.dtype, batch).step_n == torch.int64
    paths = [pytree.keystr(path) for path, _ in pytree.tree_leaves_with_path(rich_batch().select("state", "tokens"))]
    assert paths == ["['state']['arm']", "['state']['hand'][0]", "['tokens'].values", "['tokens'].lengths"]


@needs_tracing
def test_vmap_and_export_take_a_batch():
    class Loss(torch.nn.Module):
        def forward(self, batch):
            return batch.state.sum(-1) * batch.reward

    batch, other = merged_batch()[:8], merged_batch()[8:16]
    assert torch.equal(torch.vmap(Loss())(batch), Loss()(batch))
    assert torch.equal(torch.export.export(Loss(), (batch,)).module()(other), Loss()(other))


def read_fields(rows):
    total = sum(column.sum() for _, column in rows.items() if isinstance(column, torch.Tensor)) / len(rows)
    return total + rows.reward * rows["bonus"] + rows.state["hand"][0] + ("bonus" in rows) + hasattr(rows, "discount")


def make_rows(rows):
    return cloned(rows.replace(reward=rows.reward * 2, target=rows.bonus).to("cpu"))


def pick_rows(batch):
    dense = batch.drop("tokens", "task")
    return dense[1:3], dense[batch.reward.argsort()], batch.tokens.values * batch.tokens.lengths.max()


@pytest.mark.parametrize(
    ("function", "index"),
    [(read_fields, slice(None)), (read_fields, 3), (make_rows, slice(None)), (pick_rows, slice(None))],
)
@needs_tracing
def test_a_compiled_function_has_one_graph_and_reads_each_new_input(function, index):
    torch.compiler.reset()
    counter = CompileCounter()
    compiled = torch.compile(function, fullgraph=True, backend=counter)
    for seed in range(3):
        rows, same = rich_batch(seed)[index], rich_batch(seed)[index]
        if seed == 1:  # which fields have been read makes no difference, and a write into one counts
            rows.reward.add_(1), same.reward.add_(1)
        (found, structure), (expected, expected_structure) = map(pytree.tree_flatten, (compiled(rows), function(same)))
        assert structure == expected_structure
        assert all(a == b if isinstance(a, str) else torch.equal(a, b) for a, b in zip(found, expected))
    assert counter.frame_count == 1


def test_what_one_graph_cannot_do_is_right_with_graph_breaks():
    def function(batch):
        step = batch[2].replace(bonus=batch.bonus.sum())
        return step.reward + step.bonus + dict(batch)["reward"] + batch[batch.reward > 0].tokens[3].sum()

    compiled = torch.compile(function, backend="eager")
    for seed in range(2):
        assert torch.equal(compiled(rich_batch(seed)), function(rich_batch(seed)))


@needs_tracing
def test_a_compiled_loss_gives_the_same_gradients_and_rows_keep_their_gamma():
    buffer, critic = ReplayBuffer(100, seed=0), torch.nn.Linear(4, 1)
    buffer.extend(merged_batch())

    def loss(batch):
        target = batch.reward + batch.merged_gamma * batch.discount * critic(batch.next_state)[:, 0].detach()
        return (critic(batch.state)[:, 0] - target).square().mean(), batch.replace(target=target)

    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    for size in (8, 8, 5):
        batch = buffer.sample(size)
        (found, rows), (expected, _) = compiled(batch), loss(batch)
        torch.testing.assert_close(*(torch.autograd.grad(value, critic.weight) for value in (found, expected)))
        assert (len(rows), rows.merged_gamma) == (size, 0.9)


def test_lightning_trains_on_batches_and_steps(tmp_path, caplog):
    lightning = pytest.importorskip("lightning")
    caplog.set_level(logging.ERROR, "lightning.pytorch")
    seen = []

    class Learner(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.critic = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            seen.append(batch)
            loss = (self.critic(batch.state)[..., 0] - batch.reward).square().mean()
            self.log("loss", loss, on_epoch=True, batch_size=batch.reward.numel())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def steps():
        return VectorStepper("CartPole-v1", seed=0, n=40).nstep(3).firstlast(0.9)

    for loader, kind in (data_loader(steps().batch_steps(8)), StepBatch), (list(merged_batch()), SimpleStep):
        seen.clear()
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", default_root_dir=tmp_path, **quiet)
        trainer.fit(Learner(), loader if kind is StepBatch else iter(loader))
        assert {(type(rows), rows.merged_gamma) for rows in seen} == {(kind, 0.9)}
        found = StepBatch.cat(seen) if kind is StepBatch else StepBatch.stack(seen)
        assert torch.equal(found.state, merged_batch().state)
