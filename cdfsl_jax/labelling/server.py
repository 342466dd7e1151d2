"""The page's server. It listens on loopback, and answers only requests that carry its token and name its host."""

import contextlib
import secrets
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import flask
from flask.typing import ResponseReturnValue
from werkzeug import serving

from cdfsl_jax.data.images import BrokenImage
from cdfsl_jax.errors import UserError, require
from cdfsl_jax.labelling import views
from cdfsl_jax.labelling.workspace import Workspace

_LOOPBACK = "127.0.0.1"
_SIDES = {"small": 256, "large": 1024}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class _Quiet(serving.WSGIRequestHandler):
    def log_request(self, *_: Any, **__: Any) -> None:
        """Every address holds the token."""


def listen(port: int | None) -> socket.socket:
    require(0 <= (port or 0) < 2**16, f"A port is a number up to 65535, not {port}.")
    try:
        return socket.create_server((_LOOPBACK, port or 0))
    except OSError as error:
        raise UserError(f"Cannot listen on port {port}: {error.strerror}. Choose another, or give none.") from error


@contextlib.contextmanager
def serving_page(work: Workspace, listener: socket.socket) -> Iterator[tuple[serving.BaseWSGIServer, str]]:
    """A server that is ready to run, and the address of its page."""
    port, token = listener.getsockname()[1], secrets.token_urlsafe(24)
    app = _application(work, token)
    with serving.make_server(_LOOPBACK, port, app, True, request_handler=_Quiet, fd=listener.fileno()) as server:
        yield server, f"http://{_LOOPBACK}:{port}/{token}/"


def _application(work: Workspace, token: str) -> flask.Flask:
    app = flask.Flask(__name__, static_folder=Path(__file__).with_name("page"), static_url_path=f"/{token}/page")
    app.config["MAX_CONTENT_LENGTH"] = 2**20

    @app.before_request
    def admit() -> ResponseReturnValue | None:
        """Any port may be named, since a tunnel changes it. Another site's name is refused, even if it leads here."""
        request = flask.request
        host, given = request.headers.get("Host", ""), request.path.split("/")[1]
        own_host = host.partition(":")[0] in (_LOOPBACK, "localhost")
        own_page = request.headers.get("Origin") in (None, f"http://{host}")
        if own_host and own_page and secrets.compare_digest(given.encode(errors="replace"), token.encode()):
            return None
        return "Open the whole address that cdfsl label printed.", 403

    @app.after_request
    def protect(response: flask.Response) -> flask.Response:
        response.headers.update(_HEADERS)
        return response

    @app.get(f"/{token}/")
    def page() -> ResponseReturnValue:
        return app.send_static_file("index.html")

    @app.get(f"/{token}/<any(small, large):size>/<int:place>")
    def picture(size: str, place: int) -> ResponseReturnValue:
        listing = work.images.listing
        if place >= work.images.size:
            flask.abort(404)
        try:
            jpeg = views.thumbnail(listing.fetch(listing.names[place]), work.images.encoder.reading, _SIDES[size])
        except BrokenImage:
            flask.abort(404)
        return jpeg, {"Content-Type": "image/jpeg", "Cache-Control": "private, max-age=3600"}

    @app.post(f"/{token}/<any(state, label, skip, undo):action>")
    def act(action: str) -> ResponseReturnValue:
        """Every action answers with the new state."""
        view = _field("reviewed", str, ""), max(_field("limit", int, 0), 0), _field("held", list, [])
        if not all(isinstance(place, int) for place in view[2]):
            flask.abort(400)
        with work.lock:
            refusal = _attempt(work, action)
            return views.state(work, *view) | {"refusal": refusal}, 409 if refusal else 200

    return app


def _attempt(work: Workspace, action: str) -> str:
    """Returns the reason for a refusal."""
    try:
        match action:
            case "label":
                work.label(_field("image", int), _field("label", str))
            case "skip":
                work.skip(_field("image", int))
            case "undo":
                work.undo()
            case "state":
                work.refresh()
    except (UserError, OSError) as error:
        return str(error)
    return ""


def _field(name: str, kind: type, default: Any = None) -> Any:
    body = flask.request.get_json()
    value = body.get(name, default) if isinstance(body, dict) else None
    return value if type(value) is kind else flask.abort(400)
