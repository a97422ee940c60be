"""What a user of Auden writes: a subclass of its trainer, here on the toy recipe's model and data."""

import sys

import torch
from auden.trainer import BaseTrainer
from auden.utils.metric_tracker import MetricsTracker
from omegaconf import OmegaConf

import safetrain
from tests import toy


class Trainer(BaseTrainer):
    def _forward_one_batch(self, batch, is_training=True):
        loss, info = toy.compute_loss(self.data_module.params, self.model, batch, is_training)
        metrics = MetricsTracker()
        metrics.set_value("frames", info["frames"], "sum")
        metrics.set_value("loss", info["loss"] / info["frames"], "frame_avg")
        return loss, metrics


class Guarded(Trainer):
    guard = safetrain.guard(resume=True, contiguous=False, on_oom="skip", checkpoint={"every_steps": 2})
    train_one_epoch = guard(BaseTrainer.train_one_epoch)


class DataModule:
    def __init__(self, given):
        self.params, self.train_dl = given["params"], given["train_dl"]
        self.valid_names, self.valid_dls = ["dev"], [given["valid_dl"]]
        self.train_dl.sampler.constraint = "so that Auden does not ask it for its state"


def main():
    args = toy.get_parser().parse_args(sys.argv[2:])
    given = toy.build(0, 1, args)
    settings = {"use_fp16": True, "start_batch": 0, "start_epoch": 1, "num_epochs": 3, "num_steps": 1000}
    settings.update(tensorboard=False, optimizer={"type": "scaled_adam"}, use_averaged_model=True, average_period=2)
    settings.update(valid_interval=5, save_every_n=1, keep_last_k=2, log_interval=1, reset_interval=200)
    cfg = OmegaConf.create({"exp_dir": str(args.exp_dir), "data": {"use_infinite_dataset": False}, "trainer": settings})
    trainer = {"plain": Trainer, "guarded": Guarded}[sys.argv[1]](cfg, given["model"], DataModule(given))
    trainer.scaler = torch.amp.GradScaler("cuda", init_scale=4.0)
    trainer.run()


if __name__ == "__main__":
    main()
