import pytest
import torch

from myelin.models.build import build_model
from myelin.models.kernels.choice import Kernels
from myelin.trainer.settings.compose import compose

QWEN = "model.config.model_type=qwen3 model.config.head_dim=16"


@pytest.mark.parametrize(
    "overrides", ["", QWEN, f"{QWEN} model.lora.rank=2 model.lora.targets=[q_proj]"]
)
def test_loss_and_gradients_match_the_plain_forms(overrides):
    def run(kernels):
        torch.manual_seed(0)
        model = build_model(compose(overrides.split()).model, 24, kernels, 67)
        weights = {
            name: (torch.randn(weight.shape) / weight.shape[-1] ** 0.5 + (weight.dim() == 1))
            for name, weight in model.named_parameters()
        }
        model.load_state_dict(weights, assign=True)
        loss = model(*torch.randint(67, (2, 3, 24)))
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        return operations(loss.grad_fn), [loss, *torch.autograd.grad(loss, trained)]

    (used, ours), (usual, wanted) = run(Kernels(has_in_place=True)), run(Kernels())
    assert {"InPlaceNormBackward", "InPlaceRotationBackward", "_SwiGLUBackward"} <= used - usual
    for own, plain in zip(ours, wanted, strict=True):
        assert (own - plain).norm() < 1e-5 * plain.norm()


def operations(last):
    seen, waiting = set(), [last]
    while waiting:
        seen.add(node := waiting.pop())
        waiting += [before for before, _ in node.next_functions if before and before not in seen]
    return {node.name() for node in seen}
