"""What Python 3.10 lacks. There, a timeout raises ``asyncio.TimeoutError``, which is not the built-in one."""

import re
import sys
from datetime import datetime
from enum import Enum

if sys.version_info >= (3, 11):
    from asyncio import timeout
    from enum import StrEnum

    parse_time = datetime.fromisoformat
else:
    from async_timeout import timeout

    class StrEnum(str, Enum):
        __str__ = str.__str__

    def parse_time(text: str, /) -> datetime:
        return datetime.fromisoformat(re.sub(r"(?<=\.\d{6})\d+", "", text).replace("Z", "+00:00"))


__all__ = ["StrEnum", "parse_time", "timeout"]
