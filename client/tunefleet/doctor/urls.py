"""Shows a service's URL without its password."""

from urllib.parse import urlsplit

from tunefleet.doctor.finding import Finding, problem


def address_of(url: str) -> str | None:
    """Returns the URL without its login and query, or None if it is malformed: any part might then be a password."""
    try:
        parts = urlsplit(url)
        _ = parts.port  # Raises unless the port is a number.
    except ValueError:
        return None
    if not parts.scheme or "://" not in url or "@" in parts.path + parts.query + parts.fragment:
        return None
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def malformed(variable: str, example: str) -> Finding:
    fix = f"Write it as {example}, and percent-encode any / ? # or @ in a password."
    return problem(f"{variable} is not a URL that can be used.", fix)
