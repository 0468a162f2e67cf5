"""Qwen's multimodal models in vLLM without torchvision, whose wheel does not load beside PyTorch's CPU build."""

import sys
from functools import cache
from importlib import import_module
from unittest.mock import MagicMock

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models
from vllm_engines import SHAPE, randomized

PATCH = 4
START, END, IMAGE, VIDEO = range(300, 304)
MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5], "mrope_interleaved": True}
TOWER = {"depth": 2, "hidden_size": 48, "intermediate_size": 64, "num_heads": 2, "patch_size": PATCH}
TOWER |= {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
WITH_IMAGES = {"skip_tokenizer_init": False, "limit_mm_per_prompt": {"image": 2, "video": 0}}
WITH_IMAGES |= {"mm_processor_cache_gb": 0}


class Processor(transformers.Qwen3VLProcessor):
    """It takes no videos. vLLM asks for their sizes all the same, and gets those of images."""

    video_processor = property(lambda self: self.image_processor)

    @classmethod
    def get_attributes(cls):
        return ["image_processor", "tokenizer"]


@cache
def processor():
    special = {"<|vision_start|>": START, "<|vision_end|>": END, "<|image_pad|>": IMAGE, "<|video_pad|>": VIDEO}
    words = {f"w{token}": token for token in range(START)} | special
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel(words, "w0")))
    tokenizer.add_tokens([*special], special_tokens=True)
    pixels = {"shortest_edge": 16 * PATCH**2, "longest_edge": 400 * PATCH**2}
    return Processor(transformers.Qwen2VLImageProcessorPil(patch_size=PATCH, size=pixels), tokenizer)


@cache
def do_without_torchvision():
    """Images go through Transformers' Pillow code. A registered class is not inspected in another process."""
    package = "transformers.models.qwen2_vl"
    if not transformers.utils.is_torchvision_available():
        sys.modules[f"{package}.image_processing_qwen2_vl"] = import_module(f"{package}.image_processing_pil_qwen2_vl")
        sys.modules[f"{package}.video_processing_qwen2_vl"] = MagicMock()
    from vllm import ModelRegistry
    from vllm.model_executor.models.qwen3_vl import Qwen3VLForConditionalGeneration, Qwen3VLProcessingInfo
    from vllm.models.qwen3_5 import Qwen3_5ForCausalLM

    Qwen3VLProcessingInfo.get_hf_processor = lambda self, **options: processor()
    for model in Qwen3_5ForCausalLM, Qwen3VLForConditionalGeneration:
        ModelRegistry.register_model(model.__name__, model)


def tiny_qwen3_vl(folder, std=0.1, tower=TOWER, **text):
    """Only its processor is saved in `folder`."""
    text = SHAPE | {"head_dim": 32, "rope_parameters": MROPE} | text
    ids = {"vision_start_token_id": START, "vision_end_token_id": END, "image_token_id": IMAGE, "video_token_id": VIDEO}
    config = transformers.Qwen3VLConfig(
        text_config=text, vision_config=tower | {"out_hidden_size": text["hidden_size"]}, **ids
    )
    for part in processor().tokenizer, processor().image_processor:
        part.save_pretrained(folder)
    return randomized(transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager"), std)


def with_images(tokens, *grids):
    """A prompt with seeded noise after its first two tokens, of so many tokens high and wide."""
    sizes = [(2 * PATCH * high, 2 * PATCH * wide, 3) for high, wide in grids]
    images = [Image.fromarray(np.random.default_rng(size).integers(256, size=size, dtype=np.uint8)) for size in sizes]
    prompt = {"prompt_token_ids": tokens[:2] + len(grids) * [START, IMAGE, END] + tokens[2:]}
    return prompt | ({"multi_modal_data": {"image": images}} if images else {})


def transformers_inputs(prompt, more):
    """For such a prompt and `more` tokens, with each image's token repeated as vLLM repeats it."""
    images = prompt.get("multi_modal_data", {}).get("image")
    inputs = dict(processor().image_processor(images, return_tensors="pt")) if images else {}
    counts = iter((inputs["image_grid_thw"].prod(1) // 4).tolist() if images else ())
    tokens = [x for token in prompt["prompt_token_ids"] for x in [token] * (next(counts) if token == IMAGE else 1)]
    types = [int(token == IMAGE) for token in tokens] + [0] * len(more)
    return inputs | {"input_ids": torch.tensor([tokens + [*more]]), "mm_token_type_ids": torch.tensor([types])}
