"""Decoding with a Hugging Face model: free text, constrained JSON, and scoring of options."""

import copy
import io
import os
import re
import time
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, TypeAlias

import torch
import transformers as hf
from jinja2 import TemplateError
from llguidance import LLMatcher, LLTokenizer
from llguidance.hf import from_tokenizer
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from waylore._core.options import listed
from waylore.errors import InputError
from waylore.language.messages import Completion, Message, NoAnswerError, Request
from waylore.language.pretrained import load_pretrained, weight_options
from waylore.language.schemas import closed
from waylore.language.settings import ChatError

_DEFAULT_CONTEXT_TOKENS = 2048
"""T5 states no limit, but its memory grows with the square of the prompt."""

_OPTIONS_PER_PASS = 8
"""Each option in a forward pass needs its own copy of the prompt's KV cache."""
_Prefill: TypeAlias = tuple[Any, Callable[..., Any]]
"""The model's output for a prompt, and a forward pass that continues from `tokens` and `cache`."""
_REPEAT_TOKENS = 12
"""A run of this many tokens that repeats within one string means a repetition loop."""
_LONG_DECIMAL = re.compile(r"\.\d{6,}$")
"""Greedy decoding may write 1.000… until its tokens run out."""


def _load(name: str, options: dict[str, Any]) -> tuple[Any, Any]:
    config = hf.AutoConfig.from_pretrained(name, **options)
    kind: Any = hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM
    preprocessor: Any = hf.AutoTokenizer
    if type(config) in hf.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        kind, preprocessor = hf.AutoModelForImageTextToText, hf.AutoProcessor
    if config.model_type == "smolvlm":
        # Its own processor adds only video to this one, and needs torchvision and num2words.
        preprocessor = hf.Idefics3Processor
    processor = preprocessor.from_pretrained(name, **options)
    device, dtype = ("cuda", "auto") if torch.cuda.is_available() else ("cpu", torch.float32)
    model = kind.from_pretrained(name, dtype=dtype, **weight_options(options), **options)
    if not (processor.chat_template or config.is_encoder_decoder):
        raise InputError(f"{name} has no chat template: name an instruction-tuned model.")
    return model.to(device).eval(), processor


class LocalLLM:
    """A vision, causal or seq2seq model. Decoding is greedy, so a request has one answer."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._model, self._processor = load_pretrained(name, "", _load)
        self._tokenizer = getattr(self._processor, "tokenizer", self._processor)
        self._seq2seq = self._model.config.is_encoder_decoder
        self._has_vision = hasattr(self._processor, "image_processor")
        if self._has_vision and hasattr(self._processor.image_processor, "do_image_splitting"):
            # SmolVLM would split a map into 17 tiles, and eight maps would overflow its context.
            self._processor.image_processor.do_image_splitting = False
        stated = self._model.generation_config.eos_token_id
        eos_ids = [self._tokenizer.eos_token_id, *listed(stated)]
        self._eos_ids = [end for end in dict.fromkeys(eos_ids) if end is not None]
        shape = self._model.config.get_text_config()
        self._context = getattr(shape, "max_position_embeddings", _DEFAULT_CONTEXT_TOKENS)

    @torch.inference_mode()
    def generate(self, request: Request, max_tokens: int) -> Completion:
        """Free text, or JSON by constrained decoding if the request has a schema."""
        started, inputs = time.monotonic(), self._inputs(request, max_tokens)
        prompt_tokens = inputs["input_ids"].shape[1]
        processors = hf.LogitsProcessorList()
        if request.schema:
            schema = request.schema.model_json_schema()
            constraint = JsonLogitsProcessor(self._vocabulary, schema, self._eos_ids, max_tokens)
            processors.append(constraint)
        [tokens] = self._model.generate(
            **inputs,
            max_new_tokens=max_tokens,
            do_sample=False,
            eos_token_id=self._eos_ids,
            pad_token_id=self._eos_ids[0],
            logits_processor=processors,
        )
        written = tokens[1 if self._seq2seq else prompt_tokens :].tolist()
        text = self._tokenizer.decode(written, skip_special_tokens=True).strip()
        cut_short = written[-1] not in self._eos_ids
        return Completion(text, prompt_tokens, len(written), time.monotonic() - started, cut_short)

    @torch.inference_mode()
    def choose(self, requests: list[Request]) -> list[Completion | NoAnswerError]:
        """For each request, the option with the highest likelihood as the whole reply."""
        started = time.monotonic()
        outcomes: dict[int, Completion | NoAnswerError] = {}
        prompts, options = {}, {}
        for number, request in enumerate(requests):
            try:
                prompts[number] = self._inputs(request, 0)
                options[number] = self._option_tokens(request)
            except NoAnswerError as error:
                outcomes[number] = error
        prefill = _prefill_seq2seq if self._seq2seq else _prefill_causal
        stop = self._tokenizer("a.", add_special_tokens=False)["input_ids"][-1]
        eos_ids = list({*self._eos_ids, stop})
        prefills = prefill(self._model, [*prompts.values()]) if prompts else ()
        scores = [
            _option_log_probs(output, forward, tokens, eos_ids)
            for (output, forward), tokens in zip(prefills, options.values(), strict=True)
        ]
        latency_s = (time.monotonic() - started) / len(requests)
        for number, log_probs in zip(prompts, scores, strict=True):
            best = int(log_probs.argmax())
            outcomes[number] = Completion(
                requests[number].options[best],
                prompts[number]["input_ids"].shape[1],
                len(options[number][best]),
                latency_s,
                probabilities=log_probs.softmax(0).tolist(),
            )
        return [outcomes[number] for number in range(len(requests))]

    def _inputs(self, request: Request, reply_tokens: int) -> dict[str, Any]:
        pictures = [Image.open(io.BytesIO(p.data)).convert("RGB") for p in request.pictures]
        if pictures and not self._has_vision:
            raise ChatError(f"{self._name} cannot see pictures: name a vision model with `llm=`.")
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
        if not self._has_vision:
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
                f"{self._name} cannot tell the options apart, as it lacks their characters: "
                "name a multilingual model with `llm=`."
            )
        return tokens

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        if self._tokenizer.unk_token_id in self._tokenizer.encode("{", add_special_tokens=False):
            raise ChatError(f"{self._name} has no token for '{{', so it cannot write JSON.")
        size = max(len(self._model.get_output_embeddings().weight), len(self._tokenizer))
        return from_tokenizer(self._tokenizer, n_vocab=size, eos_token=self._eos_ids)


def _prefill_seq2seq(model: Any, prompts: list[dict[str, Any]]) -> Iterator[_Prefill]:
    """Encode the prompts as one batch, and start the decoder on each."""
    ids, mask = (
        pad_sequence([prompt[name][0] for prompt in prompts], batch_first=True)
        for name in ("input_ids", "attention_mask")
    )
    encoded = model.get_encoder()(input_ids=ids, attention_mask=mask).last_hidden_state
    start = ids.new_full((1, 1), model.generation_config.decoder_start_token_id)

    def decode(states: Tensor, tokens: Tensor, **options: Any) -> Any:
        states = states.expand(len(tokens), -1, -1)  # (rows, prompt, width)
        return model(encoder_outputs=(states,), decoder_input_ids=tokens, **options)

    for states, length in zip(encoded, mask.sum(1), strict=True):
        forward = partial(decode, states[None, :length])
        yield forward(start, use_cache=True), forward


def _prefill_causal(model: Any, prompts: list[dict[str, Any]]) -> Iterator[_Prefill]:
    """Run each prompt, reusing the KV cache of the prefix that they all share."""
    shared, prefix = 0, None
    if len(prompts) > 1 and not any("pixel_values" in prompt for prompt in prompts):
        shared = len(os.path.commonprefix([p["input_ids"][0, :-1].tolist() for p in prompts]))  # noqa: RUF071
    if shared:
        ids = prompts[0]["input_ids"][:, :shared]
        prefix = model(input_ids=ids, use_cache=True, logits_to_keep=1).cache
    for prompt in prompts:
        if shared:
            prompt = {"input_ids": prompt["input_ids"][:, shared:], "cache": copy.deepcopy(prefix)}
        output = model(**prompt, use_cache=True, logits_to_keep=1)
        yield output, lambda tokens, cache: model(input_ids=tokens, cache=cache)


def _option_log_probs(
    prompt: Any, forward: Callable[..., Any], options: list[list[int]], eos_ids: list[int]
) -> Tensor:
    """The log probability of each option as the whole reply, given a prefill's output."""
    totals, device = [], prompt.logits.device
    for start in range(0, len(options), _OPTIONS_PER_PASS):
        rows = [torch.tensor(o, device=device) for o in options[start : start + _OPTIONS_PER_PASS]]
        tokens = pad_sequence(rows, batch_first=True)  # (rows, width)
        lengths = tokens.new_tensor([len(row) for row in rows])
        cache = copy.deepcopy(prompt.cache)
        cache.reorder_cache(tokens.new_zeros(len(rows)))
        first = prompt.logits[:, -1:].expand(len(rows), -1, -1)
        logits = torch.cat([first, forward(tokens, cache=cache).logits], 1)
        log_probs = logits.float().log_softmax(2)  # (rows, width + 1, vocabulary)
        chosen = log_probs[:, :-1].gather(2, tokens[..., None])[..., 0]  # (rows, width)
        inside = torch.arange(tokens.shape[1], device=device) < lengths[:, None]
        # The reply must also end there, or "Collector" would always beat "Collector Road".
        ending = log_probs[torch.arange(len(rows)), lengths][:, eos_ids].logsumexp(1)
        totals.append(chosen.where(inside, 0).sum(1) + ending)
    return torch.cat(totals)


class JsonLogitsProcessor(hf.LogitsProcessor):
    """Constrained decoding of one reply: masks the tokens that would break its JSON schema."""

    def __init__(
        self, vocabulary: LLTokenizer, schema: dict[str, Any], eos_ids: list[int], max_tokens: int
    ) -> None:
        grammar = LLMatcher.grammar_from_json_schema(
            closed(schema),
            overrides={
                "whitespace_flexible": False,  # or a small model writes blank lines for ever
                "item_separator": ", ",
                "key_separator": ": ",
                "lenient": True,  # pydantic checks what the grammar cannot
            },
        )
        self._matcher = LLMatcher(vocabulary, grammar, log_level=0)
        if self._matcher.is_error():
            raise ChatError(
                f"The reply's schema cannot be compiled to a grammar: {self._matcher.get_error()}"
            )
        [self._quote] = vocabulary.tokenize_str('"')
        self._vocabulary, self._eos_ids, self._tokens_left = vocabulary, eos_ids, max_tokens
        self._string: list[int] = []
        self._started = False

    def __call__(self, input_ids: torch.LongTensor, scores: torch.FloatTensor) -> Any:
        if self._started:
            self._string.append(int(input_ids[0, -1]))
            self._matcher.consume_token(self._string[-1])
            self._tokens_left -= 1
        self._started = True
        bias = bytearray(self._matcher.compute_logit_bias())
        allowed = torch.frombuffer(bias, dtype=torch.uint8)[: scores.shape[1]] > 0
        # Most of the vocabulary is allowed only inside a free-text string.
        if allowed.sum() < len(allowed) / 2:
            self._string = []
            if _LONG_DECIMAL.search(self._vocabulary.decode_str(input_ids[0, -8:].tolist())):
                allowed = self._without_digits(allowed)
        elif allowed[self._quote] and self._should_close_string(scores):
            allowed = torch.arange(len(allowed)) == self._quote
        return scores.masked_fill(~allowed.to(scores.device), -torch.inf)

    def _without_digits(self, allowed: torch.Tensor) -> torch.Tensor:
        """Mask the digits, unless the grammar allows nothing else, as just above a minimum."""
        tokens = allowed.nonzero().flatten().tolist()
        others = allowed.clone()
        digits = [token for token in tokens if self._vocabulary.decode_str([token]).isdigit()]
        others[digits] = False
        return others if others.any() else allowed

    def _should_close_string(self, scores: Tensor) -> bool:
        """Whether the model wants to stop, repeats itself, or has used half of the tokens left."""
        string, n = self._string, _REPEAT_TOKENS
        repeats = any(string[at : at + n] == string[-n:] for at in range(len(string) - n))
        return int(scores.argmax()) in self._eos_ids or repeats or len(string) >= self._tokens_left
