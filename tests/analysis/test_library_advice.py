"""Our advice on real libraries does what it promises, when it is followed to the letter."""

import library_programs
import pytest
import torch
import transformers.utils.logging

import inspector

pytestmark = [pytest.mark.portable, pytest.mark.slow]

# The program, the kind of its finding, the words that it follows, and the graphs that are left.
PROGRAMS = [
    ("trainer_with_a_warning", "uncompiled", ".add(logging.Logger.warning_once)", 2),
    ("trainer_with_varying_lengths", "varying_size", "ACCELERATE_DYNAMO_USE_DYNAMIC", 1),
    ("trainer_that_evaluates", "uncompiled", "`model.compile()`", 2),
    ("trainer_with_a_last_batch_of_one", "size_zero_or_one", "dataloader_drop_last=True", 1),
    ("generate_on_the_wrapper", "uncompiled", "model.forward = torch.compile(model.forward)", 1),
    ("generate_without_a_cache", "varying_size", "`dynamic=True`", 1),
    ("lora_with_a_loader", "varying_size", "mark_dynamic(labels, 1)` on every batch", 1),
    ("classifier_with_and_without_a_mask", "recompile", "a mask of ones", 1),
    ("denoiser_with_python_timesteps", "python_scalar", "`dynamic=True`", 1),
    ("denoiser_at_two_resolutions", "varying_size", "mark_dynamic(sample, [2, 3])", 1),
    ("stages_of_different_widths", "parameter_shape", "force_parameter_static_shapes", 1),
    ("stochastic_depth_on_a_schedule", "python_scalar", "replace its first assignment", 1),
    ("augmentation_that_loses_the_layout", "recompile", "memory_format=torch.channels_last", 1),
]


def recorded(name, fixed):
    torch._dynamo.reset()
    transformers.utils.logging.warning_once.cache_clear()
    with torch._dynamo.config.patch(ignore_logging_functions=set()), inspector.record() as rec:
        getattr(library_programs, name)(fixed)
    return rec


@pytest.mark.parametrize(("name", "kind", "advice", "graphs"), PROGRAMS)
def test_the_finding_goes_away(name, kind, advice, graphs):
    (finding,) = [each for each in recorded(name, False).findings if each.kind == kind]
    assert advice in finding.fix
    assert "<locals>" not in finding.message

    after = recorded(name, True)
    assert len(after.compilations) == graphs
    assert kind not in {each.kind for each in after.findings}
    # A batch that grew from one is not a last batch.
    assert not any("drop_last" in each.fix for each in after.findings)
