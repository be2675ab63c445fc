"""Training in Lightning that is stopped and resumed sees the batches of a run that was not."""

import os

import lightning
import pytest
import torch
import torch.distributed as dist
from processes import run_together
from toy_envs import count, vector_stepper

import fastrl_lite as fl
from fastrl_lite.datapipes.iter import IterableWrapper

pytestmark = pytest.mark.filterwarnings("ignore::lightning.pytorch.utilities.warnings.PossibleUserWarning")

STEPS = 11


class Learner(lightning.LightningModule):
    """Notes its batches, and saves a checkpoint after each batch, validation and epoch."""

    def __init__(self, folder=None):
        super().__init__()
        self.weight, self.folder = torch.nn.Parameter(torch.zeros(())), folder
        self.seen, self.epochs, self.saved = [], [], []

    def training_step(self, batch):
        self.seen.append(batch.state.flatten().tolist())
        self.epochs.append(self.current_epoch)
        return (self.weight * batch.reward).sum()

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def on_train_batch_end(self, *_):
        if self.folder and len(self.seen) < STEPS - 3:
            self.saved.append((len(self.seen), self.folder / f"{len(self.saved)}.ckpt"))
            self.trainer.save_checkpoint(self.saved[-1][1])

    on_train_epoch_end = on_train_batch_end

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.on_train_batch_end()


def fit(loader, folder=None, checkpoint=None, steps=STEPS, validates=False, **options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_steps=steps, accelerator="cpu", enable_model_summary=False, **quiet, **options)
    trainer.fit(learner := Learner(folder), loader, fl.data_loader([0]) if validates else None, ckpt_path=checkpoint)
    return learner


def filled(**options):
    buffer = fl.ReplayBuffer(99, seed=0, **options)
    vector_stepper([count(99)], 14).sink(buffer).run()
    return buffer


READERS = {
    "count": lambda: fl.SampleReader(filled(), 4, count=4),
    "endless": lambda: fl.SampleReader(filled(), 4),
    "epochs with no len": lambda: fl.SampleReader(filled(sampler=fl.EpochSampler()), 4),
    "epochs with a len": lambda: fl.SampleReader(filled(sampler=fl.EpochSampler()), 4, across_ranks=True),
}


def assert_resumes(name, folder, workers=0, at=slice(None), **options):
    def build():
        return fl.data_loader(READERS[name](), workers)

    torch.manual_seed(0)  # from which workers take their seeds
    whole = fit(build(), folder, **options)
    assert len(whole.seen) == STEPS
    for taken, checkpoint in whole.saved[at]:
        resumed = fit(build(), checkpoint=checkpoint, **options)
        assert (resumed.seen, resumed.epochs) == (whole.seen[taken:], whole.epochs[taken:]), checkpoint.name
    return whole.seen


@pytest.mark.parametrize(
    "options", [{}, {"limit_train_batches": 3}, {"validates": True, "val_check_interval": 2}], ids=str
)
@pytest.mark.parametrize("name", READERS)
def test_it_resumes_after_any_batch_validation_or_epoch(name, options, tmp_path):
    seen = assert_resumes(name, tmp_path, **options)
    assert seen == fit(fl.data_loader(READERS[name]()), **options).seen  # saving changes nothing


@pytest.mark.parametrize("name", ["count", "epochs with no len", "epochs with a len"])
def test_it_resumes_with_workers(name, tmp_path):
    assert_resumes(name, tmp_path, workers=2, at=slice(1, 5, 2))


def test_it_resumes_with_a_loader_and_a_thread_inside_the_pipeline(tmp_path, monkeypatch):
    monkeypatch.setitem(READERS, "inside", lambda: IterableWrapper(fl.data_loader(READERS["endless"]().prefetch())))
    assert_resumes("inside", tmp_path, at=slice(3))


@pytest.mark.parametrize("name", READERS)
def test_a_run_that_has_stopped_goes_on_from_a_later_checkpoint_or_with_the_same_loader(name, tmp_path):
    whole = fit(fl.data_loader(READERS[name]())).seen
    stopped = fit(loader := fl.data_loader(READERS[name]()), steps=6)
    stopped.trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert fit(fl.data_loader(READERS[name]()), checkpoint=tmp_path / "last.ckpt").seen == whole[6:]
    assert fit(loader, steps=STEPS - 6).seen == whole[6:]


@pytest.mark.parametrize("name", ["count", "epochs with no len", "epochs with a len"])
def test_it_resumes_a_run_of_so_many_epochs(name, tmp_path):
    whole = fit(fl.data_loader(READERS[name]()), tmp_path, steps=-1, max_epochs=3)
    for taken, checkpoint in whole.saved[2:6]:
        resumed = fit(fl.data_loader(READERS[name]()), checkpoint=checkpoint, steps=-1, max_epochs=3)
        assert resumed.seen == whole.seen[taken:], checkpoint.name


@pytest.mark.parametrize("options", [{}, {"steps": -1, "max_epochs": 2}], ids=str)
def test_a_bare_pipe_trains_and_is_refused_at_a_resume(options, tmp_path):
    for _, checkpoint in fit(READERS["count"](), tmp_path, **options).saved[::4]:  # in an epoch, and at its end
        with pytest.raises(ValueError, match="data_loader"):
            fit(READERS["count"](), checkpoint=checkpoint, **options)


def test_the_loader_takes_trust_for_lightning(tmp_path):
    class Late(fl.Stage):
        def push(self, item):
            self.norm = torch.nn.Identity()
            return [item]

    _, checkpoint = fit(fl.data_loader(Late(READERS["count"]())), tmp_path).saved[0]
    with pytest.raises(ValueError, match="trust=True"):
        fit(fl.data_loader(Late(READERS["count"]())), checkpoint=checkpoint)
    assert len(fit(fl.data_loader(Late(READERS["count"]()), trust=True), checkpoint=checkpoint).seen) == STEPS - 1


def test_each_rank_resumes_from_the_one_checkpoint_of_ddp(offline, tmp_path):
    def on_rank(rank):
        os.environ |= {"LOCAL_RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo"}
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=2)
        for name in ("endless", "epochs with a len"):
            seen = assert_resumes(name, tmp_path / name, at=slice(3), strategy="ddp", devices=2)
            dist.all_gather_object(by_rank := [None, None], seen)
            assert by_rank[0] != by_rank[1]

    run_together(lambda: on_rank(0), lambda: on_rank(1))
    with pytest.raises(ValueError, match="2 ranks"):
        fit(fl.data_loader(READERS["endless"]()), checkpoint=tmp_path / "endless" / "0.ckpt")
