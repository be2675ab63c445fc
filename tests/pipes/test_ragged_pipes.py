"""Text and ragged arrays through pipes, and groups of rows."""

import numpy as np
import pytest
from ragged_rows import episode, varied

from fastrl_lite import Ragged, ReplayBuffer, RowGrouper, SQLExperienceStorage, StepBatch, StoreReader, data_loader
from fastrl_lite.datapipes.iter import IterableWrapper


def cut(rows, size):
    """As single steps for a size of 0."""
    return IterableWrapper([rows[at : at + size] for at in range(0, len(rows), size)] if size else list(rows))


def stored(rows, location=None):
    buffer = ReplayBuffer(len(rows), location)
    buffer.extend(rows)
    return buffer


@pytest.mark.parametrize("size", [0, 1, 2, 9])
def test_merged_windows_take_the_next_state_of_their_last_step(size):
    rows = StepBatch.cat([episode(4, 1), episode(2, 2)])
    (merged,) = cut(rows, size).nstep(3).firstlast(0.5).batch_steps(99)
    assert merged.state["text"] == rows.state["text"] and merged.action == rows.action
    assert merged.next_state["text"] == [f"step {n}" for n in (4, 5, 5, 5, 3, 3)]
    assert merged.next_state["tokens"].tolist() == [[1] * 4, [1] * 5, [1] * 5, [1] * 5, [2] * 3, [2] * 3]
    assert merged.reward.tolist() == [1.75, 1.75, 1.5, 1, 1.5, 1]


@pytest.mark.parametrize("size", [0, 9])
@pytest.mark.parametrize(("next_step_n", "lengths"), [(5, [2, 1]), (2, [1, 1])])
def test_a_jump_is_a_gap_unless_the_row_spans_it(size, next_step_n, lengths):
    rows = episode(2).replace(step_n=[1, 5], next_step_n=[next_step_n, 6])
    items = cut(rows, size).nstep(2)
    windows = [window for item in items for window in (item if size else [item])]
    assert list(map(len, windows)) == lengths


@pytest.mark.parametrize("size", [0, 3])
def test_returns_and_sinks(size, make_buffer):
    buffer = make_buffer(9)
    list(cut(episode(4), size).returns_to_go().sink(buffer))
    assert list(buffer[:].drop("return_to_go")) == list(episode(4)) and buffer["return_to_go"].tolist() == [4, 3, 2, 1]


def test_a_critic_gets_the_columns():
    (rows,) = cut(episode(3), 9).gae(lambda state: state["tokens"].lengths.float(), gamma=1, lam=0)
    assert rows.advantage.tolist() == [2, 2, -2] and rows.action == episode(3).action


def prompts():
    rng = np.random.default_rng(0)
    return varied(24).replace(prompt=rng.permutation(list("aabcde") * 4).tolist())


def naive_groups(rows, size):
    waiting, groups = {}, []
    for row in rows:
        waiting.setdefault(row.prompt, []).append(row)
        if len(waiting[row.prompt]) == size:
            groups.append(waiting.pop(row.prompt))
    return groups


@pytest.mark.parametrize("size", [0, 1, 5, 24])
def test_groups_do_not_depend_on_how_batches_were_cut(size):
    assert [list(group) for group in cut(prompts(), size).group_rows("prompt", 4)] == naive_groups(prompts(), 4)


@pytest.mark.parametrize("field", ["state", "state.x", "pair.0"])
def test_any_field_can_be_the_key(field):
    groups = list(RowGrouper([varied(3), varied(3)[::-1]], field, 2))
    assert [group.n.tolist() for group in groups] == [[2, 2], [1, 1], [0, 0]]


def test_short_groups_are_dropped_with_one_warning():
    with pytest.warns(UserWarning, match="dropped 5 groups of 'prompt', with 6 rows") as caught:
        assert len(list(cut(prompts(), 5).group_rows("prompt", 3))) == 6
    assert len(caught) == 1


def test_a_missing_field_is_named():
    with pytest.raises(ValueError, match=r"needs the field 'task'.*prompt"):
        list(cut(prompts(), 5).group_rows("task", 3))


@pytest.mark.parametrize("workers", [0, 1])
def test_it_resumes_with_its_short_groups(workers, tmp_path):
    buffer = stored(prompts(), tmp_path)

    def make():
        return data_loader(StoreReader(buffer, 5).group_rows("prompt", 4), num_workers=workers)

    first, second = make(), make()
    groups = [next(iter(first))]
    second.load_state_dict(first.state_dict())
    assert [list(group) for group in [*groups, *second]] == naive_groups(prompts(), 4)


def test_workers_never_split_a_group(tmp_path):
    buffer = stored(prompts(), tmp_path)
    with pytest.raises(ValueError, match="groups would be split"):
        list(data_loader(StoreReader(buffer, 5).group_rows("prompt", 4), num_workers=2))
    reader = StoreReader(buffer, 5)
    reader.apply_sharding(2, 0)  # as torch's own DataLoader does in a worker
    with pytest.raises(ValueError, match="groups would be split"):
        list(reader.group_rows("prompt", 4))
    groups = list(RowGrouper(data_loader(StoreReader(buffer, 5), num_workers=2), "prompt", 4))
    assert sorted(group.prompt for group in groups) == [[letter] * 4 for letter in "aabcde"]
    rows = StepBatch.cat(groups)
    assert list(rows[rows.n.argsort()]) == list(prompts())


def test_an_empty_answer_joins_its_group(tmp_path):
    with SQLExperienceStorage(tmp_path / "rows.db") as store:
        for log_probs in [], [-0.5], []:
            store.write({"prompt": "a", "log_probs": Ragged([log_probs])})
        (group,) = StoreReader(store, 3).group_rows("prompt", 3)
    assert group.log_probs.tolist() == [[], [-0.5], []]
