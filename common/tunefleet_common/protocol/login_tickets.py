"""Signs and checks the tickets in the dashboard's login links.

A link may end up in a log, so it carries a ticket in place of the API token. A ticket only logs a browser in, and
expires.
"""

import hmac
import time

_VALID_SECONDS = 24 * 3600


def _signed(token: str, expiry: str) -> str:
    return f"{expiry}.{hmac.digest(token.encode(), expiry.encode(), 'sha256')[:16].hex()}"


def login_link(url: str, token: str) -> str:
    """The ticket is in the URL's fragment, which a browser does not send to the server."""
    return f"{url.rstrip('/')}/#login={_signed(token, str(int(time.time()) + _VALID_SECONDS))}"


def is_valid(ticket: str, token: str) -> bool:
    expiry = ticket.partition(".")[0]
    return hmac.compare_digest(ticket.encode(), _signed(token, expiry).encode()) and time.time() < int(expiry)
