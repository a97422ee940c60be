"""The greedy search of a run, against icefall's own."""

import pytest
import torch

from safetrain.diagnose.rebuild import rebuilt
from safetrain.launch.recipe_file import load_recipe
from safetrain.patching import Lifetime, Patches
from safetrain.recipe.greedy import GreedySearch
from safetrain.records import validations
from safetrain.records.folder import Folder
from tests.helpers import events, load, on_ranks
from tests.icefall import kit
from tests.icefall.test_zipformer import SCRIPT

pytestmark = pytest.mark.icefall

LOSSES = {
    "transducer": {"use_ctc": 0, "seed": 1, "base_lr": 0.045},
    "both": {"seed": 2, "base_lr": 0.06},
    "cr-ctc": {"use_transducer": 0, "use_cr_ctc": 1, "seed": 3, "base_lr": 0.035},
}


def error_rate_by_icefall(rank, world_size, recipe, checkpoint):
    with rebuilt(load_recipe(recipe)) as loop, torch.no_grad():
        import kaldialign
        from beam_search import greedy_search_batch
        from icefall.decode import ctc_greedy_search

        model = loop.module.eval()
        model.load_state_dict(load(checkpoint)["model"])
        errors = tokens = 0
        for batch in loop.arguments["valid_dl"]:
            encoded, lengths = model.forward_encoder(batch["inputs"], batch["supervisions"]["num_frames"])
            if model.use_transducer:
                outputs = greedy_search_batch(model, encoded, lengths)
            else:
                outputs = ctc_greedy_search(model.ctc_output(encoded), lengths)
            for reference, output in zip(
                loop.arguments["sp"].encode(batch["supervisions"]["text"]), outputs, strict=True
            ):
                errors += kaldialign.edit_distance(reference, output)["total"]
                tokens += len(reference)
        return errors / tokens


@pytest.mark.parametrize("loss", LOSSES)
def test_a_healthy_zipformer_has_the_error_rate_that_icefall_finds_and_no_warning(tmp_path, loss):
    kit.librispeech_like(tmp_path / "data", 240)
    values = {**kit.SMALL_ZIPFORMER, **kit.data_flags(tmp_path / "data"), "max_duration": 10, **LOSSES[loss]}
    exp_dir = tmp_path / "exp"
    kit.guarded(SCRIPT, exp_dir, **values, num_epochs=4, save_every_n=1, average_period=1, keep_last_k=400)
    assert not events(exp_dir)
    (history,) = validations.parse(Folder(exp_dir).validations.read_bytes().splitlines()).values()
    assert len(history) == 4 and history[-1].loss < history[0].loss
    for validation in (history[0], history[-1]):
        checkpoint = exp_dir / f"checkpoint-{validation.step}.pt"
        (theirs,) = on_ranks(1, error_rate_by_icefall, exp_dir.with_suffix(".yaml"), checkpoint)
        print(f"\n{loss}: {validation}. icefall's search gives {theirs:.1%}")
        assert validation.error_rate == pytest.approx(theirs, abs=0.01)


def test_k2s_ctc_loss_is_searched_like_torchs():
    import k2

    scores = torch.randn(3, 12, 5, generator=torch.Generator().manual_seed(0)).log_softmax(-1)
    references, frames = [[1, 1, 2], [4], [3, 2]], [12, 9, 7]

    def decoded(loss):
        search = GreedySearch(torch.nn.Identity())
        with Patches(Lifetime.PASS) as patches:
            search.install(patches)
            loss()
        return search.decode()

    segments = torch.tensor([[row, 0, each] for row, each in enumerate(frames)], dtype=torch.int32)
    by_k2 = decoded(lambda: k2.ctc_loss(k2.ctc_graph(references), k2.DenseFsaVec(scores, segments)))
    targets = torch.tensor(sum(references, []))
    by_torch = decoded(lambda: torch.nn.functional.ctc_loss(scores.transpose(0, 1), targets, frames, [3, 1, 2]))
    assert by_k2 == by_torch and [each.reference for each in by_k2] == references
