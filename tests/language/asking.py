import io

from PIL import Image
from pydantic import BaseModel, Field

from waylore.language import Chat, ChatSettings, Message, Picture, Request

GOOD = {"reasoning": "A short way.", "minutes": 7}


class Answer(BaseModel):
    reasoning: str
    minutes: float = Field(gt=0)


def picture(colour="white", side_px=768):
    Image.new("RGB", (side_px, side_px), colour).save(file := io.BytesIO(), "JPEG")
    return Picture(file.getvalue())


def question(number=0, *more):
    return Request(str(number), [Message("user", [f"Trip {number}.", *more])], Answer)


def questions(count):
    return [question(number) for number in range(count)]


def chat_with(server, **settings):
    return Chat(ChatSettings(**{"llm": "scripted", "base_url": server.url} | settings))


def ask_one(chat, request):
    [reply] = chat.ask([request])
    return reply


def choose(chat, prompts, options):
    turns = ([Message("user", prompt)] for prompt in prompts)
    return list(chat.ask([Request(str(n), t, options=options) for n, t in enumerate(turns)]))
