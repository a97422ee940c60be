"""What a resume says about a flag that has changed."""

from safetrain.checkpoint import changes


def test_a_flag_of_the_schedule_that_the_point_restores_is_not_said_to_take_effect():
    began = {"min_lr": 0.001, "base_lr": 0.04}
    now = {"min_lr": 0.002, "base_lr": 0.02}
    built = {"scheduler.min_lr": 0.002, "optimizer.lr": 0.02}
    loaded = {"scheduler.min_lr": 0.001, "optimizer.lr": 0.04}
    assert changes.describe(began, now, built, loaded) == [
        "--min-lr was 0.001 and is 0.002: no effect, since scheduler.min_lr is restored from the resume point",
        "--base-lr was 0.04 and is 0.02: takes effect",
    ]
