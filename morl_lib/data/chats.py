"""Conversations as an input and a reference: a user's turn, and the reply to it."""

from collections.abc import Mapping
from typing import Any

from morl_lib.data.cells import NoValue, is_list

CHAT_COLUMNS = ("messages", "conversations", "conversation")
ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "developer": "system"}


def is_chat(cell: Any) -> bool:
    """A list of turns, with `role` and `content` or, as in ShareGPT, `from` and `value`."""
    return is_list(cell) and len(cell) > 0 and all(map(is_turn, cell))


def is_turn(turn: Any) -> bool:
    return isinstance(turn, Mapping) and ("role" in turn or ("from" in turn and "value" in turn))


def exchange(chat: Any) -> dict[str, Any]:
    """A chat's texts, by role. What is not a chat stands as the user's text."""
    if not is_chat(chat):
        return {"user": None if is_list(chat) and len(chat) == 0 else chat}
    roles = [role_of(turn) for turn in chat]
    spoken = [role for role in roles if role != "system"]
    if spoken not in (["user"], ["user", "assistant"]):
        return {"user": NoValue("is a chat, but not one user's turn and at most one reply")}
    return {role: content_of(turn) for role, turn in zip(roles, chat, strict=True)}


def reply(cell: Any) -> Any:
    """The text of a reference that is written as an assistant's turn."""
    if is_chat(cell) and role_of(cell[-1]) == "assistant":
        return content_of(cell[-1])
    return cell


def role_of(turn: Mapping[str, Any]) -> str:
    role = str(turn.get("role", turn.get("from"))).strip().lower()
    return ROLES.get(role, role)


def content_of(turn: Mapping[str, Any]) -> Any:
    content = turn.get("content", turn.get("value"))
    if not is_list(content):
        return content
    texts: list[Any] = [part.get("text") if isinstance(part, Mapping) else part for part in content]
    if not all(isinstance(text, str) for text in texts):
        return NoValue("has a part that is not text")
    return "\n".join(texts)
