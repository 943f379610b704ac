"""Plain text from the markup of a page."""

import html
import re


def extract_text(page, start='<section class="impression', end="</footer>"):
    """Return the text from the tag that contains `start` to the markup `end`."""
    markup = page.decode().partition(start)[2].partition(">")[2].partition(end)[0]
    assert markup, f"{start} is not in the page"
    text = html.unescape(re.sub("<[^>]*>", " ", markup))
    return " ".join(text.replace("\N{SOFT HYPHEN}", "").split())
