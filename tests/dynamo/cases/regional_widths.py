"""The residual blocks of a UNet are compiled one by one. Their widths differ, which is one cause with one fix."""

import torch
from diffusers import UNet2DModel
from diffusers.models.resnet import ResnetBlock2D


def run():
    kinds = dict(down_block_types=["DownBlock2D"] * 2, up_block_types=["UpBlock2D"] * 2)
    unet = UNet2DModel(
        8, block_out_channels=(8, 16), layers_per_block=1, norm_num_groups=4, **kinds
    ).eval()
    for block in unet.modules():
        if isinstance(block, ResnetBlock2D):
            block.compile(backend="eager")
    with torch.no_grad():
        unet(torch.randn(2, 3, 8, 8), 5)


def right(rec):
    """There are at most four findings, and no two give the same fix."""
    fixes = [finding.fix for finding in rec.findings if finding.fix]
    return 0 < len(rec.findings) <= 4 and len(set(fixes)) == len(fixes)


EXPECT = {"outcomes": None, "fix": None}
