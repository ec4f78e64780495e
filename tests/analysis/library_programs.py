"""Programs on real libraries. With `fixed`, each follows our advice for it to the letter."""

import logging
import os
import tempfile
from unittest import mock

import diffusers
import peft
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader

BACKEND = "aot_eager"
SMALL = {"num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 2, "vocab_size": 50}


def llama():
    config = transformers.LlamaConfig(**SMALL, intermediate_size=16, use_cache=False)
    return transformers.LlamaForCausalLM(config)


def bert():
    config = transformers.BertConfig(**SMALL, intermediate_size=16)
    return transformers.BertForSequenceClassification(config)


def gpt2():
    config = transformers.GPT2Config(**SMALL, bos_token_id=0, eos_token_id=0, use_cache=False)
    return transformers.GPT2LMHeadModel(config)


def tokens(*shape):
    return torch.randint(1, 50, shape)


def train(model, lengths, evaluate=False, **options):
    rows = [{"input_ids": (ids := tokens(n)), "labels": ids.clone()} for n in lengths]
    with tempfile.TemporaryDirectory() as folder:
        options = {"torch_compile": True, "torch_compile_backend": BACKEND} | options
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=options.pop("batch", 1),
            num_train_epochs=1,
            save_strategy="no",
            use_cpu=True,
            disable_tqdm=True,
            **options,
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
        trainer.train()
        if evaluate:
            trainer.evaluate()


def trainer_with_a_warning(fixed):
    if fixed:
        torch._dynamo.config.ignore_logging_functions.add(logging.Logger.warning_once)
    train(gpt2(), [5, 7, 9])


def trainer_with_varying_lengths(fixed):
    with mock.patch.dict(os.environ, {"ACCELERATE_DYNAMO_USE_DYNAMIC": "1"} if fixed else {}):
        train(llama(), [5, 7, 9])


def trainer_that_evaluates(fixed):
    model = llama()
    if fixed:
        model.compile(backend=BACKEND)
    plain = {"torch_compile": False, "torch_compile_backend": None}
    train(model, [6, 6], evaluate=True, **plain if fixed else {})


def trainer_with_a_last_batch_of_one(fixed):
    train(llama(), [6] * 5, batch=2, dataloader_drop_last=fixed)


def generate_on_the_wrapper(fixed):
    model = llama().eval()
    if fixed:
        model.forward = torch.compile(model.forward, backend=BACKEND)
    else:
        model = torch.compile(model, backend=BACKEND)
    model.generate(tokens(2, 4), max_new_tokens=1)


def generate_without_a_cache(fixed):
    model = llama().eval()
    model.forward = torch.compile(model.forward, backend=BACKEND, dynamic=fixed or None)
    model.generate(tokens(2, 4), max_new_tokens=3, min_new_tokens=3)


def lora_with_a_loader(fixed):
    model = peft.get_peft_model(llama(), peft.LoraConfig(r=2, target_modules=["q_proj"]))
    compiled = torch.compile(model, backend=BACKEND)
    for ids in DataLoader([tokens(2, n) for n in (5, 7, 9)], batch_size=None):
        labels = ids.clone()
        if fixed:
            torch._dynamo.mark_dynamic(ids, 1)
            torch._dynamo.mark_dynamic(labels, 1)
        compiled(input_ids=ids, labels=labels).loss.backward()


def classifier_with_and_without_a_mask(fixed):
    compiled, ids = torch.compile(bert().eval(), backend=BACKEND), tokens(2, 5)
    for mask in (torch.ones_like(ids), torch.ones_like(ids) if fixed else None):
        compiled(input_ids=ids, attention_mask=mask)


def unet():
    return diffusers.UNet2DModel(
        in_channels=1,
        out_channels=1,
        layers_per_block=1,
        block_out_channels=(4,),
        norm_num_groups=2,
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        add_attention=False,
    ).eval()


@torch.no_grad()
def denoiser_with_python_timesteps(fixed):
    compiled = torch.compile(unet(), backend=BACKEND, dynamic=fixed or None)
    for step in (900, 600, 300):
        compiled(torch.ones(2, 1, 6, 8), step)


@torch.no_grad()
def denoiser_at_two_resolutions(fixed):
    compiled = torch.compile(unet(), backend=BACKEND)
    for size in ((6, 10), (12, 14)):
        sample = torch.ones(2, 1, *size)
        if fixed:
            torch._dynamo.mark_dynamic(sample, [2, 3])
        compiled(sample, torch.tensor(5))


class Stage(nn.Module):
    """A residual stage in the manner of timm, with stochastic depth."""

    def __init__(self, width):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width)
        self.drop_path = 0.1

    def forward(self, x):
        keep = (torch.rand(x.shape[0], 1, 1, 1) > self.drop_path) / (1 - self.drop_path)
        return x + self.norm(self.conv(x)).relu() * keep


def stages_of_different_widths(fixed):
    flags = ("force_parameter_static_shapes", "force_nn_module_property_static_shapes")
    with torch._dynamo.config.patch(dict.fromkeys(flags, not fixed)):
        for width in (4, 6, 10):
            stage = torch.compile(Stage(width), backend=BACKEND, dynamic=fixed or None)
            stage(torch.ones(2, width, 5, 7))


def stochastic_depth_on_a_schedule(fixed):
    stage = Stage(4)
    if fixed:
        del stage.drop_path
        stage.register_buffer("drop_path", torch.tensor(0.1))
    compiled = torch.compile(stage, backend=BACKEND)
    for rate in (0.1, 0.2, 0.3):
        if fixed:
            stage.drop_path.fill_(rate)
        else:
            stage.drop_path = rate
        compiled(torch.ones(2, 4, 5, 7))


def augmentation_that_loses_the_layout(fixed):
    compiled = torch.compile(Stage(4).to(memory_format=torch.channels_last), backend=BACKEND)
    images = torch.ones(2, 4, 5, 7).contiguous(memory_format=torch.channels_last)
    for x in (images, torch.stack(list(images))):
        compiled(x.contiguous(memory_format=torch.channels_last) if fixed else x)
