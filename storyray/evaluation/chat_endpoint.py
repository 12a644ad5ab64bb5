"""Asks a language model through the OpenAI chat protocol. Only `study rate` imports this."""

import os
import random
import re
from dataclasses import dataclass
from importlib.util import find_spec
from threading import Event
from typing import Any
from urllib.parse import urlsplit

from pydantic import BaseModel, Field, ValidationError

from storyray.data.story import printable
from storyray.errors import StoryrayError
from storyray.storage import public_name

if not find_spec("openai"):
    raise StoryrayError(
        "`study rate` needs the `openai` extra. In the clone, run: pip install '.[openai]'"
    )

import httpx2
import openai

_FIRST_WAIT, _LONGEST_BACKOFF, _LONGEST_WAIT, _CONNECT_SECONDS = 0.5, 30.0, 120.0, 5.0
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_SHORTEST_SECRET = 8  # a placeholder such as "x" must not be struck out of every reply
_OPTIONS = (("response_format", "temperature"), ("response_format",), ("temperature",), ())
"""The optional parts of a request, in the order of trying. A schema keeps a small model to the
form of an answer, but not every server takes one, and reasoning models refuse a temperature."""


class Unanswered(Exception):
    """A request got no reply, even with retries. Other requests may still get theirs."""


class Refused(Unanswered):
    """The server will not complete this prompt, so a retry is of no use."""


@dataclass(frozen=True)
class Message:
    text: str
    is_whole: bool
    """False if a token limit or a content filter cut it short."""


class _Part(BaseModel):
    type: str
    text: str = ""


class _Message(BaseModel):
    content: str | list[_Part] | None = None


class _Choice(BaseModel):
    message: _Message
    finish_reason: str | None = None


class _Completion(BaseModel):
    """What is read of a response. The client itself lets any body through."""

    choices: list[_Choice] = Field(min_length=1)


class ChatEndpoint:
    """A model on a server. Threads can share it, and none of its messages holds the API key."""

    def __init__(
        self, url: str, model: str, key_variable: str | None, timeout: float, retries: int
    ) -> None:
        url = _base_url(url)
        self.model, self._retries, self._key = model, retries, _api_key(url, key_variable)
        self._server, self._was_reached = urlsplit(url).netloc, False
        self._options: tuple[tuple[str, ...], ...] = _OPTIONS
        self._client = openai.OpenAI(
            base_url=url,
            api_key=self._key or "none",  # the client insists on one
            timeout=openai.Timeout(timeout, connect=_CONNECT_SECONDS),
            max_retries=0,  # its own retries could not be called off by Ctrl-C
        )
        if not self._key:
            self._client.organization = self._client.project = None

    def close(self) -> None:
        self._client.close()

    def ask(self, prompt: str, schema: dict[str, Any], stop: Event) -> Message:
        """Returns the model's reply. A fault that every request would meet is a `StoryrayError`."""
        shape = {"name": "rating", "strict": True, "schema": schema}
        optional = {"response_format": {"type": "json_schema", "json_schema": shape}}
        values = optional | {"temperature": 0}
        options = self._options
        for names in options:
            try:
                body = self._post(prompt, {name: values[name] for name in names}, stop)
            except Refused:
                if not names:
                    raise
            else:
                self._options = options[options.index(names) :]
                break
        try:
            choice = _Completion.model_validate_json(body).choices[0]
        except ValidationError:
            raise Refused(f"The response is not a chat completion: {self._quote(body)}") from None
        content = choice.message.content or ""
        if not isinstance(content, str):
            content = "".join(part.text for part in content if part.type == "text")
        is_whole = choice.finish_reason not in ("length", "content_filter")
        return Message(self._without_key(content), is_whole)

    def _post(self, prompt: str, options: dict[str, Any], stop: Event) -> str:
        """Returns a response's body. Passing faults are retried, with exponential back-off."""
        wait, fault = 0.0, "It was stopped."
        for attempt in range(self._retries + 1):
            if stop.wait(wait):
                break
            wait = min(_FIRST_WAIT * 2**attempt, _LONGEST_BACKOFF) * random.uniform(0.75, 1)
            try:
                response = self._client.chat.completions.with_raw_response.create(
                    model=self.model, messages=[{"role": "user", "content": prompt}], **options
                )
            except openai.APIStatusError as error:
                self._was_reached, fault = True, self._passing_fault(error)
                asked = error.response.headers.get("retry-after", "")
                if re.fullmatch(r"[0-9]+(\.[0-9]+)?", asked):
                    wait = max(wait, min(float(asked), _LONGEST_WAIT))
            except openai.APIConnectionError as error:
                fault = f"{error} {self._quote(str(error.__cause__ or ''))}".strip()
                no_connection = httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError
                if isinstance(error.__cause__, no_connection) and not self._was_reached:
                    raise StoryrayError(
                        f"Cannot reach {self._server} ({fault}). Is the server running, and is "
                        "--endpoint right?"
                    ) from None
            else:
                self._was_reached = True
                return response.text
        raise Unanswered(fault)

    def _passing_fault(self, error: openai.APIStatusError) -> str:
        """Describes a fault that is worth a retry, and raises any other."""
        status = error.status_code
        fault = f"{self._server} answered {status}: {self._quote(error.response.text)}"
        if status == 401:  # its text often has a part of the key
            problem = "refused the API key" if self._key else "wants an API key, and was sent none"
            raise StoryrayError(
                f"{self._server} {problem} (401). Put the key in an environment variable, and "
                "name that with --api-key-env."
            ) from None
        if status in (400, 413, 422) or (
            status == 500 and "response_format" in error.response.text
        ):
            raise Refused(fault) from None
        if status in (404, 405, 501):
            raise StoryrayError(
                f"{fault}\nCheck --model, and that --endpoint is the API's base, which usually "
                "ends in /v1."
            ) from None
        if error.code == "insufficient_quota" or (status < 500 and status not in (408, 409, 429)):
            raise StoryrayError(fault) from None
        return fault

    def _quote(self, text: str) -> str:
        return printable(self._without_key(text))[:300]

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "[key]") if len(self._key) >= _SHORTEST_SECRET else text


def _base_url(url: str) -> str:
    """Checks an endpoint without ever showing it, since it may hold a secret."""
    if public_name(url := url.strip()) != url:
        raise StoryrayError(
            "--endpoint cannot hold credentials or options. Put the key in an environment "
            "variable, and name that with --api-key-env."
        )
    try:
        parts, _ = urlsplit(url), httpx2.URL(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except (ValueError, httpx2.InvalidURL):
        is_valid = False
    if not is_valid or "@" in parts.netloc:
        raise StoryrayError("--endpoint must be a URL, such as http://localhost:8080/v1.")
    return url.rstrip("/").removesuffix("/chat/completions")


def _api_key(url: str, variable: str | None) -> str:
    """Returns the key for `url`, or nothing.

    Unless it is named, OPENAI_API_KEY goes only to OpenAI, to OPENAI_BASE_URL and to this machine,
    so that trying another provider does not hand it the key.
    """
    if variable is not None and not os.environ.get(variable, "").strip():
        raise StoryrayError(
            "--api-key-env takes the name of an environment variable that holds the key, and that "
            "variable is not set."
        )
    homes = ("https://api.openai.com", os.environ.get("OPENAI_BASE_URL", ""))
    parts = urlsplit(url)
    is_home = parts.hostname in _LOOPBACK or any(parts[:2] == urlsplit(h)[:2] for h in homes)
    if variable is None and not is_home:
        return ""
    key = os.environ.get(variable := variable or "OPENAI_API_KEY", "").strip()
    if not re.fullmatch(r"[!-~]*", key):  # the client's own error would show it
        raise StoryrayError(f"{variable} has a space or another character that no API key has.")
    return key
