"""``download.py LINK-FILE TARGET``: saves what a URL gives, and prints the HTTP status, as curl would.

The image's Python may be as old as 3.6. No message has the URL, which is a secret.
"""

import shutil
import sys
import urllib.error
import urllib.request

_SILENCE_SECONDS = 30


def download(link_file: str, target: str) -> int:
    with open(link_file) as file:
        link = file.read()
    try:
        with urllib.request.urlopen(link, timeout=_SILENCE_SECONDS) as response, open(target, "wb") as saved:
            shutil.copyfileobj(response, saved)
            if response.length:
                raise OSError("the connection was closed before the end")
            print(response.status)
    except urllib.error.HTTPError as error:
        print(error.code)
    except Exception as error:
        print(str(error).replace(link.partition("?")[2], "...") or type(error).__name__, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(download(*sys.argv[1:]))
