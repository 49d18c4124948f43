import pytest

from hpdaemon.policy.losses import NonFiniteLoss, alert, non_finite_loss


@pytest.mark.parametrize("name", ["loss", "train/Loss", "val_loss_epoch", "minibatch_loss"])
@pytest.mark.parametrize("value", ["NaN", "Infinity", "-Infinity"])
def test_a_loss_that_is_not_finite_is_found(name, value):
    assert non_finite_loss({"lr": 0.1, name: value}) == (name, value)


def test_what_is_no_loss_or_is_finite_is_passed_over():
    values = dict.fromkeys(["best_loss", "min_loss", "loss_scale", "grad_norm"], "Infinity")
    assert non_finite_loss(values | {"loss": 1e308, "other_loss": "text"}) is None


def test_only_the_ranks_of_the_first_step_are_named():
    fields = alert([NonFiniteLoss(8, 0, "loss", "NaN"), NonFiniteLoss(7, 3, "loss", "Infinity")], 4)
    assert fields["culprits"] == [3]
    assert fields["summary"] == "loss became Infinity at step 7, first on rank 3."


def test_a_loss_that_breaks_everywhere_at_once_names_nobody():
    assert alert([NonFiniteLoss(7, rank, "loss", "NaN") for rank in range(4)], 4)["culprits"] == []
