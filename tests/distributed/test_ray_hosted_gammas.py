"""A hosted store keeps the gamma of merged rows, as it does in one process."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from servers import wait_until

from fastrl_lite import FileStorage, QueueStorage, SQLExperienceStorage, StepBatch


def merged(n, gamma):
    return StepBatch.from_rows(StepBatch({"n": [n]}).to_rows().with_gamma(gamma))


@pytest.fixture(scope="module")
def queue(cluster):
    return QueueStorage.get_wrapper(9, actor_name="merged queue")


def test_another_gamma_is_refused(queue, tmp_path):
    file = FileStorage.get_wrapper(tmp_path / "rows.jsonl", actor_name="merged file")
    for store in (queue, file, SQLExperienceStorage.get_wrapper("sqlite://", actor_name="merged table")):
        store.write(merged(0, 0.9))
        store.write(merged(1, None))
        with pytest.raises(ValueError, match=r"gamma 0\.9.*gamma 0\.8"):
            store.write(merged(2, 0.8))
        for rows in (next(store.scan(9)), store.read(9)):
            assert rows.n.tolist() == [0, 1] and rows.merged_gamma == 0.9


def test_a_long_read_stops_where_an_emptied_queue_takes_another_gamma(queue):
    queue.write(merged(0, 0.9))
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(queue.read, 2, 60)
        wait_until(lambda: not queue.length(), "the reader")
        time.sleep(0.6)  # so that the next row comes in a later call of the read
        queue.write(merged(1, 0.8))
        assert [reading.result().merged_gamma, queue.read(2).merged_gamma] == [0.9, 0.8]
