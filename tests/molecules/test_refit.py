import pytest
import torch

from lightning_merge import UserError, gmerge
from lightning_merge.gmerging.refit import refit_head


@pytest.mark.parametrize(("molecules", "most_error"), [(400, 0.01), (50, 0.1), (15, 1)])
def test_a_head_finds_a_faint_signal_and_does_not_overfit(molecules, most_error):
    """The expert's embedding is an affine map of ours, in which some directions have shrunk a hundredfold."""
    torch.manual_seed(0)
    head, wanted = torch.nn.Linear(20, 2).requires_grad_(False), torch.randn(molecules + 200, 20)
    ours = wanted * torch.tensor([1.0, 0.01] * 10) + 1e-5 * torch.randn_like(wanted) + 0.1
    expected, before = head(wanted[molecules:]), head(ours[molecules:])
    refit_head(head, [ours[:molecules]], wanted[:molecules])
    assert (head(ours[molecules:]) - expected).square().mean() <= most_error * (before - expected).square().mean()


def test_merging_again_refuses_other_settings(gmerged):
    with pytest.raises(UserError, match="To change --steps, start from --base"):
        gmerge(model=gmerged, drop=["nitro"], out="out", steps=7)
