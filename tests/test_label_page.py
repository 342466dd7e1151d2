"""The page and its server. Every request goes to a server that the test has started on loopback."""

import contextlib
import io
import shutil
import signal
import socket
import threading
import time
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
import requests
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import cdfsl_jax
from cdfsl_jax.data import table_listings
from cdfsl_jax.data.images import Reading
from cdfsl_jax.inference.fitted import FittedClassifier
from cdfsl_jax.labelling import api, predictions, views
from tests import support

pytestmark = pytest.mark.xdist_group("page")

FILE = Path("labels.csv")
SOME = "path,label\n" + "".join(f"scans/{name}/0{number}.png,{name}\n" for name in "lkj" for number in (1, 0))
FLAGS = ["gpu", "quic", "background-networking", "component-update", "sync"]
PATIENCE = 120  # seconds, for a machine that is busy


class Client:
    def __init__(self, address):
        self.address, self.http = address, requests.Session()
        self.http.trust_env = False  # no proxy

    def send(self, action="state", **fields):
        return self.http.post(self.address + action, json=fields).json()

    def until(self, condition, **fields):
        deadline = time.monotonic() + PATIENCE
        while not condition(state := self.send(**fields)):
            assert time.monotonic() < deadline
            time.sleep(0.05)
        return state

    def label(self, name, label):
        cards = self.send(held=list(range(100)))["images"]
        (place,) = (int(place) for place, card in cards.items() if card["name"] == name)
        return self.send("label", image=place, label=label)


@pytest.fixture(autouse=True)
def scans(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Path(shutil.copytree(data / "test", "scans"))


@pytest.fixture
def serve(trained):
    with contextlib.ExitStack() as stack:

        def start(content=None):
            stack.close()
            if content:
                FILE.write_text(content)
            server, address = stack.enter_context(api.page(trained, "scans", FILE))
            threading.Thread(target=server.serve_forever, args=[0.02]).start()
            stack.callback(server.shutdown)
            return Client(address)

        yield start


@pytest.fixture
def page():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert chromium, "The page's tests need chromium on PATH."
    with sync_playwright() as playwright:
        arguments = ["--no-first-run", *(f"--disable-{flag}" for flag in FLAGS)]
        page, errors = playwright.chromium.launch(executable_path=chromium, args=arguments).new_page(), []
        expect.set_options(timeout=1000 * PATIENCE)
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        assert not errors


def saved():
    listing = table_listings.labelled(FILE)
    return {name.removeprefix("scans/"): label for name, label in zip(listing.names, listing.labels, strict=True)}


def test_it_settles_to_what_predict_gives(serve, trained, scans):
    shutil.copy(scans / "j/00.png", scans / "j/copy.png")
    shutil.move(scans / "k/09.png", "outside.png")
    client = serve(SOME + "scans/j/copy.png,j\noutside.png,k\n")
    client.label("l/05.png", "l")
    client.label("j/02.png", "k")
    state = client.until(lambda state: state["settled"], held=list(range(100)), reviewed="k", limit=100)
    shown = {f"scans/{card['name']}": card["guesses"][0] for card in state["images"].values()}
    expected = cdfsl_jax.predict(trained, FILE, scans)
    assert len(shown) == len(expected) == 50
    for path, label, confidence in expected:
        assert shown[path] == {"name": label, "probability": pytest.approx(confidence, abs=1e-4)}
    encoder = cdfsl_jax.load(trained)
    found = FittedClassifier.fit(encoder, encoder.classifier(), table_listings.labelled(FILE)).validation
    assert [state["accuracy"][end] for end in ("accuracy", "low", "high")] == pytest.approx(found[:3])
    doubtful = sorted((p for p in expected if p.label == "k" and p.path[6:] not in saved()), key=lambda p: p.confidence)
    assert [f"scans/{state['images'][str(place)]['name']}" for place in state["predicted"]] == [
        p.path for p in doubtful
    ]


def test_a_label_takes_effect_while_the_classifier_is_still_busy(serve, monkeypatch):
    release, settle = threading.Event(), predictions.settled
    monkeypatch.setattr(predictions, "settled", lambda *given: release.wait(PATIENCE) and settle(*given))
    state = serve(SOME).label("m/00.png", "m")
    release.set()
    assert not state["settled"]
    assert saved()["m/00.png"] == "m"
    assert next(counts["predicted"] for counts in state["classes"] if counts["name"] == "m") >= 5


def test_edits_are_kept_and_a_restart_continues(serve):
    client = serve()
    client.label("j/00.png", "cat")
    edited = "Label;Note;Path\r\ncat;first;scans/j/00.png\r\nCat;mine;scans/j/01.png\r\n"
    FILE.write_bytes(edited.encode())
    client.label("j/02.png", " CAT ")
    assert FILE.read_bytes().decode() == edited + "cat;;scans/j/02.png\r\n"
    state = serve().until(lambda state: state["queue"])
    assert state["classes"] == [{"name": "cat", "labelled": 3, "predicted": 0}]
    assert not any(card["label"] for card in state["images"].values())


@pytest.mark.parametrize("content", [b"", b'path,label\n"scans/j/00.png,j\n', b"path,label\ngone.png,j\n", b"\xff\0"])
def test_an_unreadable_file_is_never_overwritten(serve, content):
    client = serve()
    client.label("j/00.png", "cat")
    FILE.write_bytes(content)
    for state in (client.label("j/01.png", "cat"), client.send("undo")):
        assert "Nothing was saved" in state["refusal"]
        assert "labels.csv" in state["tableProblem"]
    assert FILE.read_bytes() == content
    FILE.write_text("path,label\n")
    assert not client.label("j/01.png", "cat")["tableProblem"]
    assert saved() == {"j/01.png": "cat"}


def test_undo_restores_a_label_but_yields_to_the_file(serve):
    client = serve()
    for name, label in (("j/00.png", "cat"), ("j/01.png", "cat"), ("j/01.png", "dog")):
        client.label(name, label)
    client.send("undo")
    assert saved() == {"j/00.png": "cat", "j/01.png": "cat"}
    FILE.write_text(FILE.read_text().replace("01.png,cat", "01.png,lynx"))
    assert "changed in the file" in client.send("undo")["refusal"]
    client.send("undo")
    assert saved() == {"j/01.png": "lynx"}


def test_names_that_would_not_read_back_are_refused(serve):
    client = serve()
    for name in ("N/A", "None of these", "a\0b", "\ud800", "x" * 201):
        assert client.label("j/00.png", name)["refusal"]
    assert FILE.read_text() == "path,label\n"


def test_it_answers_only_its_own_page(serve):
    client = serve()
    address, http, url = client.address, client.http, urlsplit(client.address)
    root, label = f"http://{url.netloc}/", {"image": 0, "label": "cat"}
    assert url.hostname == "127.0.0.1"
    assert "default-src 'self'" in http.get(address).headers["Content-Security-Policy"]
    for path in ("", "small/0", "wrong/small/0", "é/", "page/script.js"):
        assert http.get(root + path).status_code == 403
    for headers in ({"Host": f"other.invalid:{url.port}"}, {"Origin": "http://other.invalid"}, {"Origin": "null"}):
        assert http.get(address, headers=headers).status_code == 403
        assert http.post(address + "label", json=label, headers=headers).status_code == 403
    assert http.post(address + "label", data=label).status_code == 415
    for body in ([], {"image": "0", "label": "cat"}, {"image": 0}, label | {"held": ["0"]}):
        assert http.post(address + "label", json=body).status_code == 400
    for image in (-1, 50):
        assert client.send("label", image=image, label="cat")["refusal"]
    assert FILE.read_text() == "path,label\n"


def test_it_serves_only_the_folders_images(serve, scans):
    shutil.move(scans / "n/09.png", "outside.png")
    client = serve("path,label\noutside.png,n\n")
    assert Image.open(io.BytesIO(client.http.get(client.address + "large/48").content)).size == (24, 24)
    (scans / "j/00.png").unlink()
    for path in ("small/0", "small/49", "small/-1", "labels.csv", "page/..%2Fserver.py"):
        assert client.http.get(client.address + path).status_code == 404


def test_a_thumbnail_is_upright_and_keeps_its_proportions():
    exif = Image.Exif()
    exif[274] = 6
    Image.new("RGB", (400, 100)).save("turned.jpg", exif=exif)
    Image.fromarray(np.full((20, 60), 2000, np.uint16)).save("deep.png")
    turned, deep = (
        Image.open(io.BytesIO(views.thumbnail(name, Reading(integer_range=(0, 4000)), 200)))
        for name in ("turned.jpg", "deep.png")
    )
    assert (turned.size, deep.size) == ((50, 200), (60, 20))
    assert np.mean(deep) == pytest.approx(128, abs=2)


def test_bad_input_is_refused_and_nothing_is_written(trained, command):
    FILE.write_text("notes on something else\n")
    command("label", trained.workdir, "scans", "--labels", FILE).refused("Line 1")
    command("label", trained.workdir, "scans", "--labels", "scans/j/00.png").refused(".csv")
    command("label", trained.workdir, "scans", "--labels", "new.csv", "--port", 70000).refused("65535")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        command("label", trained.workdir, "scans", "--labels", "new.csv", "--port", port).refused(port)
    assert FILE.read_text() == "notes on something else\n"
    assert not Path("new.csv").exists()


def test_the_command_prints_its_address_and_stops_at_ctrl_c(trained):
    prelude = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    process = support.start(["label", trained.workdir, "scans", "--labels", FILE], prelude)
    try:
        Client(process.stdout.readline().strip()).label("j/00.png", "cat")
        process.send_signal(signal.SIGINT)
    finally:
        finished = support.finish(process)
    assert finished.code == 0, finished.err
    assert saved() == {"j/00.png": "cat"}


def test_labelling_with_the_keyboard_in_a_browser(serve, page, scans):
    markup = "<img src=x onerror=alert(1)>"
    for path in list(scans.glob("*/*")):
        path.rename(path.with_stem(f"<b>{path.stem}"))
    client, requested = serve(), []
    page.on("request", lambda request: requested.append(request.url))
    first = client.until(lambda state: state["queue"])
    names = [first["images"][str(place)]["name"] for place in first["queue"]]
    page.goto(client.address)
    expect(page.locator("#caption")).to_have_text(names[0])
    expect(page.locator("#name")).to_be_focused()
    page.keyboard.type(f"{markup}\nn__proto__\n12s2")  # faster than the server answers
    expect(page.locator("#progress")).to_contain_text("5 of 50")
    expected = dict(zip(names[:4], [markup, "__proto__"] * 2, strict=True))
    assert saved() == expected | {names[5]: "__proto__"}
    expect(page.locator("#classes .name")).to_have_text([markup, "__proto__"])
    assert page.locator("b, img[onerror]").count() == 0

    page.keyboard.type("uu")
    expect(page.locator("#caption")).to_have_text(names[4])
    assert saved() == expected
    expect(page.locator("#interval")).to_contain_text("95% interval")
    expect(page.locator("#updating")).to_be_hidden()
    expect(page.locator("#picture")).to_have_js_property("naturalWidth", 24)
    guess = page.locator("#guesses .name").first.text_content()
    page.keyboard.press("Enter")
    expect(page.locator("#progress")).to_contain_text("5 of 50")
    assert saved()[names[4]] == guess
    assert all(url.startswith(client.address) for url in requested)


def test_correcting_in_the_grid_in_a_browser(serve, page):
    client = serve(SOME)
    client.until(lambda state: state["settled"])
    page.goto(client.address)
    page.locator("#to-review:enabled").click()
    expect(page.locator("#reviewed")).to_have_text("l")
    tiles = page.locator("#predicted .tile")
    names = tiles.evaluate_all("tiles => tiles.map(tile => tile.title)")
    rival = tiles.first.locator(".rival").get_attribute("value")
    tiles.first.locator(".rival").click()
    expect(tiles.first.locator(".badge")).to_have_text(rival)
    tiles.nth(1).locator("select").select_option("j")
    expect(tiles.nth(1).locator(".badge")).to_have_text("j")
    tiles.nth(2).locator("img").click()
    page.keyboard.type("\n2")
    expect(page.locator("#progress")).to_contain_text("10 of 50")
    assert [saved()[name] for name in names[:4]] == [rival, "j", "l", "k"]
    assert tiles.evaluate_all("tiles => tiles.map(tile => tile.title)") == names
    page.keyboard.press("r")
    expect(page.locator("#examples .tile")).to_have_count(3)

    FILE.write_text("")
    expect(page.locator("#problem")).to_contain_text("labels.csv is empty")
    FILE.write_text(SOME.replace(",l\n", ",lynx\n"))
    expect(page.locator("#classes .name")).to_have_text(["k", "j", "lynx"])
    expect(page.locator("#problem")).to_be_hidden()
