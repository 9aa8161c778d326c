"""The user's side of a chat: reads messages, and shows answers as they come."""

import contextlib
import signal
import sys
from typing import Any

from longtune.data.turns import as_answer
from longtune.errors import InputError
from longtune.output.terminal import Terminal
from longtune.process import streams
from longtune.process.signals import Handlers
from longtune.tokenization.row_encoder import RowEncoder
from longtune.tokenization.tokenizer import Tokenizer, decode

_HELP = (
    "Ctrl-C stops an answer, /reset starts afresh, and /exit or Ctrl-D leaves. "
    "A line that ends in \\ goes on."
)
_UNFINISHED_CHARACTER = "\N{REPLACEMENT CHARACTER}"


class Conversation:
    def __init__(
        self, tokenizer: Tokenizer, encoder: RowEncoder, terminal: Terminal, system: str | None
    ) -> None:
        self._tokenizer = tokenizer
        self._encoder = encoder
        self._terminal = terminal
        self._opening = [{"role": "system", "content": system}] if system else []
        self.messages: list[Any] = list(self._opening)
        self.interrupted = False
        self._reading = False
        self._answer: list[int] = []
        self._shown = 0  # how many of the answer's characters are printed
        self._interactive = sys.stdin is not None and sys.stdin.isatty()
        self._handlers = Handlers()
        self._handlers.set((signal.SIGINT,), self._interrupt)
        if self._interactive:
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401  With it, input() edits lines and remembers them.
            terminal.say(_HELP)

    def next_prompt(self) -> list[int]:
        """The next prompt's ids. Empty if the user leaves, or nobody reads the output any more."""
        if not streams.check_output():
            return []
        if self.messages and self.messages[-1]["role"] == "user":  # It was too long to answer.
            self.messages.pop()
        while (text := self._read_message()) not in (None, "/exit", "/quit"):
            if text in ("/reset", "/clear"):
                self.messages = list(self._opening)
                self._terminal.say("The conversation starts afresh.")
            elif text == "/help":
                self._terminal.say(_HELP)
            elif text and (ids := self._with_message(text)):
                self.interrupted, self._answer, self._shown = False, [], 0
                return ids
        return []

    def show_token(self, token: int) -> None:
        self._answer.append(token)
        self._show(decode(self._tokenizer, self._answer).rstrip(_UNFINISHED_CHARACTER))

    def end_answer(self, ended: bool) -> None:
        text = decode(self._tokenizer, self._answer)
        text = text if ended else text.rstrip(_UNFINISHED_CHARACTER)
        self._show(text)
        self._terminal.stream("\n\n" if self._interactive else "\n")
        self.messages += as_answer(text)

    def close(self) -> None:
        self._handlers.restore()

    def _show(self, text: str) -> None:
        self._terminal.stream(text[self._shown :])
        if not streams.check_output():
            self.interrupted = True
        self._shown = max(self._shown, len(text))

    def _with_message(self, text: str) -> list[int]:
        messages = [*self.messages, {"role": "user", "content": text}]
        try:
            ids = self._encoder.encode_prompt(("That message", {"messages": messages}))
        except InputError as error:
            if not self._interactive:
                raise
            self._terminal.warn(str(error))
            return []
        self.messages = messages
        return list(ids)

    def _read_message(self) -> str | None:
        if sys.stdin is None:  # It was closed from the start.
            return None
        lines: list[str] = []
        try:
            self._reading = True
            while not lines or lines[-1].endswith("\\"):
                lines.append(input(("... " if lines else ">>> ") if self._interactive else ""))
            self._reading = False
        except EOFError:
            self._reading = False
            if self._interactive:
                self._terminal.stream("\n")
            if not lines:
                return None
        except UnicodeDecodeError:
            raise InputError(f"The input is not {sys.stdin.encoding} text.") from None
        except OSError as error:
            raise InputError(f"Cannot read standard input: {error.strerror}.") from None
        except KeyboardInterrupt:
            if not self._interactive:
                raise
            self._terminal.stream("\n")
            return ""
        return "\n".join(line.removesuffix("\r").removesuffix("\\") for line in lines).strip()

    def _interrupt(self, *_: object) -> None:
        self.interrupted = True
        if self._reading:
            self._reading = False
            raise KeyboardInterrupt
