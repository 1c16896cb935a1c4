"""A Hugging Face model, whether vision, causal or seq2seq: its prompt, and what it writes."""

import io
import time
from functools import cached_property
from typing import Any

import torch
import transformers as hf
from jinja2 import TemplateError
from PIL import Image
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from waylore.errors import InputError
from waylore.language.likelihood import causal_scores, seq2seq_scores
from waylore.language.messages import Completion, Message, NoAnswerError, Request
from waylore.language.pretrained import load_pretrained, weight_options
from waylore.language.settings import ChatError
from waylore.language.steering import JsonSteering, vocabulary_of

_UNSTATED_CONTEXT = 2048
"""T5 states no limit, but its memory grows with the square of the prompt."""


def _load(name: str, options: dict[str, Any]) -> tuple[Any, Any]:
    config = hf.AutoConfig.from_pretrained(name, **options)
    kind: Any = hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM
    reader: Any = hf.AutoTokenizer
    if config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        kind, reader = hf.AutoModelForImageTextToText, hf.AutoProcessor
    processor = reader.from_pretrained(name, **options)
    device, dtype = ("cuda", "auto") if torch.cuda.is_available() else ("cpu", torch.float32)
    model = kind.from_pretrained(name, dtype=dtype, **weight_options(options), **options)
    if not (processor.chat_template or config.is_encoder_decoder):
        raise InputError(f"{name} has no chat template: name a model tuned to follow instructions.")
    return model.to(device).eval(), processor


class Decoder:
    """Greedy, so that a request has one answer."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._model, self._processor = load_pretrained(name, "", _load)
        self._tokenizer = getattr(self._processor, "tokenizer", self._processor)
        self._seq2seq = self._model.config.is_encoder_decoder
        self._sees = hasattr(self._processor, "image_processor")
        if self._sees and hasattr(self._processor.image_processor, "do_image_splitting"):
            # SmolVLM would blow a map up into 17 tiles, and eight maps would pass its context.
            self._processor.image_processor.do_image_splitting = False
        stated = self._model.generation_config.eos_token_id
        ends = [self._tokenizer.eos_token_id, *(stated if isinstance(stated, list) else [stated])]
        self._ends = [end for end in dict.fromkeys(ends) if end is not None]
        shape = self._model.config.get_text_config()
        self._context = getattr(shape, "max_position_embeddings", _UNSTATED_CONTEXT)

    @torch.inference_mode()
    def write(self, request: Request, max_tokens: int) -> Completion:
        """Free text, or JSON held to the request's schema token by token."""
        began, inputs = time.monotonic(), self._inputs(request, max_tokens)
        prompt_tokens = inputs["input_ids"].shape[1]
        steering = hf.LogitsProcessorList()
        if request.schema:
            form = request.schema.model_json_schema()
            steering.append(JsonSteering(self._vocabulary, form, self._ends, max_tokens))
        [tokens] = self._model.generate(
            **inputs,
            max_new_tokens=max_tokens,
            do_sample=False,
            eos_token_id=self._ends,
            pad_token_id=self._ends[0],
            logits_processor=steering,
        )
        written = tokens[1 if self._seq2seq else prompt_tokens :].tolist()
        text = self._tokenizer.decode(written, skip_special_tokens=True).strip()
        cut_short = written[-1] not in self._ends
        return Completion(text, prompt_tokens, len(written), time.monotonic() - began, cut_short)

    @torch.inference_mode()
    def choose(self, requests: list[Request]) -> list[Completion | NoAnswerError]:
        """For each request, the option that the model is likeliest to give as its whole reply."""
        began = time.monotonic()
        outcomes: dict[int, Completion | NoAnswerError] = {}
        prompts, options = {}, {}
        for number, request in enumerate(requests):
            try:
                prompts[number] = self._inputs(request, 0)
                options[number] = self._option_tokens(request)
            except NoAnswerError as error:
                outcomes[number] = error
        score = seq2seq_scores if self._seq2seq else causal_scores
        stop = self._tokenizer("a.", add_special_tokens=False)["input_ids"][-1]
        ends = list({*self._ends, stop})
        scores = (
            score(self._model, [*prompts.values()], [*options.values()], ends) if prompts else []
        )
        latency_s = (time.monotonic() - began) / len(requests)
        for number, logs in zip(prompts, scores, strict=True):
            best = int(logs.argmax())
            outcomes[number] = Completion(
                requests[number].options[best],
                prompts[number]["input_ids"].shape[1],
                len(options[number][best]),
                latency_s,
                probabilities=logs.softmax(0).tolist(),
            )
        return [outcomes[number] for number in range(len(requests))]

    def _inputs(self, request: Request, reply_tokens: int) -> dict[str, Any]:
        pictures = [Image.open(io.BytesIO(p.data)).convert("RGB") for p in request.pictures]
        if pictures and not self._sees:
            raise ChatError(f"{self._name} cannot see pictures: name a vision model with --llm.")
        text = self._prompt(request)
        special = self._seq2seq  # a chat template writes its own special tokens
        if pictures:
            try:
                inputs = self._processor(
                    text=text, images=pictures, add_special_tokens=special, return_tensors="pt"
                )
            except ValueError as error:  # such as a picture's placeholder typed as text
                raise NoAnswerError(f"rejected: {error}") from error
        else:
            inputs = self._tokenizer(
                text, add_special_tokens=special, return_tensors="pt", verbose=False
            )
        if (needed := inputs["input_ids"].shape[1] + reply_tokens) > self._context:
            raise NoAnswerError(f"too long: {needed:,} tokens, for a context of {self._context:,}")
        return dict(inputs.to(self._model.device))

    def _prompt(self, request: Request) -> str:
        if not self._processor.chat_template:
            return request.text
        try:
            return self._templated(request)
        except TemplateError:  # Gemma 2 and Mistral have no system role
            return self._templated(request.without_system_turn())

    def _templated(self, request: Request) -> str:
        turns = [self._turn(message) for message in request.messages]
        return str(
            self._processor.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
        )

    def _turn(self, message: Message) -> dict[str, Any]:
        if not self._sees:
            return message.as_json()
        content = [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
            for part in message.parts
        ]
        return {"role": message.role, "content": content}

    def _option_tokens(self, request: Request) -> list[list[int]]:
        space = " " if not self._seq2seq and self._prompt(request).endswith(":") else ""
        texts = [space + option for option in request.options]
        tokens: list[list[int]] = self._tokenizer(texts, add_special_tokens=False)["input_ids"]
        if len(set(map(tuple, tokens))) < len(set(texts)) or not all(tokens):
            raise ChatError(
                f"{self._name} cannot tell the options apart, as it lacks their letters: "
                "name a multilingual model with --llm."
            )
        return tokens

    @cached_property
    def _vocabulary(self) -> Any:
        if self._tokenizer.unk_token_id in self._tokenizer.encode("{", add_special_tokens=False):
            raise ChatError(f"{self._name} has no token for '{{', so it cannot write JSON.")
        size = self._model.get_output_embeddings().weight.shape[0]
        return vocabulary_of(self._tokenizer, size, self._ends)
