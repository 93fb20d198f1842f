"""Keep keys, passwords and logins out of what gets passed around."""

import re

_HIDDEN = "(hidden)"
_SECRET = re.compile(
    r"(api_?key|password|secret(_\w*key)?|(^|\.|access_|auth_|api_|hf_)token)$", re.I
)
_URL_LOGIN = re.compile(r"(?<=://)[^/@\s]+(?=@)")


def redact(name: str, value: str) -> str:
    """Return a setting's value as it may be shown.

    Example:
        >>> redact("logger.api_key", "abc"), redact("tracking_uri", "https://ana:abc@example.com")
        ('(hidden)', 'https://(hidden)@example.com')
    """
    return _HIDDEN if _SECRET.search(name) else _URL_LOGIN.sub(_HIDDEN, value)
