"""DomainNet and TFDS, on small archives of the real layout served on loopback."""

import functools
import hashlib
import http.server
import sys
import threading
import zipfile
from pathlib import Path

import pytest

import cdfsl_jax
from cdfsl_jax import UserError
from cdfsl_jax.data import cache, domainnet, domainnet_download, sources
from cdfsl_jax.data.images import Framing
from cdfsl_jax.data.sources import DataSpec
from tests import support

pytestmark = pytest.mark.xdist_group("tfds")
SPLIT = domainnet.class_split()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The unpacked copy in `unpacked`, and the download site's layout beside it."""
    root, classes = tmp_path_factory.mktemp("site"), [name for names in SPLIT.values() for name in names[:3]]
    for folder in ("groundtruth", "domainnet/txt"):
        (root / folder).mkdir(parents=True)
    for seed, (domain, archive) in enumerate({"real": "real.zip", "clipart": "groundtruth/clipart.zip"}.items()):
        support.write_classes(root / "unpacked" / domain, classes, 9, seed)
        paths = sorted(path.relative_to(root / "unpacked") for path in (root / "unpacked" / domain).glob("*/*"))
        with zipfile.ZipFile(root / archive, "w") as file:
            for path in paths:
                file.write(root / "unpacked" / path, path)
        for name, stems in zip(domainnet.list_names(domain), ("01234", "567"), strict=True):  # 08.png is unlisted
            for folder in ("domainnet/txt", "unpacked"):
                (root / folder / name).write_text("".join(f"{path} 7\n" for path in paths if path.stem[1] in stems))
    return root


class Handler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        """A file in `replies` is answered by that function of its content, with no length stated."""
        reply = self.server.replies.get(self.path.rpartition("/")[2])
        if not reply:
            return super().do_GET()
        self.send_response(200)
        self.end_headers()
        return self.wfile.write(reply(Path(self.translate_path(self.path)).read_bytes()))

    def copyfile(self, source, output):
        cut = self.server.cut and self.path.endswith(".zip")
        self.server.requested.append(self.path)
        output.write(source.read(1000 if cut else -1))

    def log_message(self, *_):
        pass


@pytest.fixture
def server(site, tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=site)) as server:
        server.cut, server.requested, server.replies = False, [], {}
        monkeypatch.setenv("CDFSL_DOMAINNET_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("CDFSL_CACHE", str(tmp_path))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def decoded(split, **settings):
    return cache.decoded(sources.find(DataSpec("domainnet", target="clipart", **settings), split), Framing(16, 16))


def test_the_class_split_is_64_261_20_and_disjoint():
    assert [len(SPLIT[name]) for name in ("source", "unlabelled", "test")] == [64, 261, 20]
    assert len({name for names in SPLIT.values() for name in names}) == 345


def test_a_download_survives_interruption_and_equals_the_unpacked_copy(server, site):
    server.cut = True
    with pytest.raises(UserError, match=r"(?s)put these files in .*groundtruth/clipart.zip"):
        decoded("test")
    server.cut = False
    for split in ("test", "unlabelled"):
        downloaded, unpacked = decoded(split), decoded(split, root=str(site / "unpacked"))
        assert (len(downloaded), downloaded.fingerprint) == (24, unpacked.fingerprint)
    assert decoded("test").classes == tuple(SPLIT["test"][:3])
    assert sorted(path.rpartition("/")[2] for path in server.requested) == [
        "clipart.zip",
        "clipart.zip",
        "clipart_test.txt",
        "clipart_train.txt",
    ]
    assert "tensorflow" not in sys.modules


PAGE = b"<!DOCTYPE html>\n<html><body>Please sign in</body></html>"


@pytest.mark.parametrize(
    ("name", "reply", "words"),
    [
        ("clipart.zip", lambda _: PAGE, "is a web page"),
        ("clipart.zip", lambda content: content[:-500], "not a whole zip archive"),
        ("clipart.zip", lambda content: content[:500] + bytes(50) + content[550:], "is damaged at"),
        ("clipart_test.txt", lambda _: PAGE, "is a web page"),
        ("clipart_test.txt", lambda content: content[:-9], "is not a list .* at line 27"),
        ("clipart_train.txt", lambda _: b"", "is empty"),
    ],
)
def test_a_bad_download_is_refused_and_not_kept(server, name, reply, words):
    server.replies[name] = reply
    with pytest.raises(UserError, match=f"{name} .*{words}"):
        decoded("test")
    server.replies.clear()
    assert len(decoded("test")) == 24


def test_a_stalled_download_ends(server, monkeypatch):
    monkeypatch.setattr(domainnet_download, "_SILENT_SECONDS", 0.5)
    given_up = threading.Event()
    server.replies["clipart.zip"] = lambda content: b"" if given_up.wait(20) else content
    with pytest.raises(UserError, match=r"clipart\.zip .*stalled"):
        decoded("test")
    given_up.set()


def test_the_home_sites_files_must_be_the_published_ones(server, site, monkeypatch):
    paths = [site / "groundtruth/clipart.zip", *site.glob("domainnet/txt/clipart*")]
    published = {path.name: (path.stat().st_size, hashlib.sha256(path.read_bytes()).hexdigest()) for path in paths}
    monkeypatch.setattr(domainnet_download, "_PUBLISHED", published)
    monkeypatch.setattr(domainnet_download, "_HOME", f"http://127.0.0.1:{server.server_port}")
    for reply, words in (
        (lambda content: content.partition(b"\n")[2], "bytes, not the published"),
        (lambda content: content * 2, "longer than the published"),
        (lambda content: content.replace(b" 7", b" 8"), "published SHA-256"),
    ):
        server.replies["clipart_train.txt"] = reply
        with pytest.raises(UserError, match=words):
            decoded("test")
    server.replies.clear()
    assert len(decoded("test")) == 24


def test_a_web_page_put_in_place_by_hand_is_refused(server, tmp_path):
    (tmp_path / "domainnet").mkdir()
    (tmp_path / "domainnet/clipart_test.txt").write_bytes(PAGE)
    with pytest.raises(UserError, match=r"clipart_test\.txt is a web page\. Delete it"):
        decoded("test")


def test_files_put_in_place_by_hand_need_no_network(server, site, tmp_path):
    (tmp_path / "domainnet").mkdir()
    for path in (site / "real.zip", *site.glob("domainnet/txt/real*")):
        (tmp_path / "domainnet" / path.name).symlink_to(path)
    assert decoded("source").classes == tuple(SPLIT["source"][:3])
    assert not server.requested


def test_the_preset_and_any_prepared_data_set_train(server, data, tmp_path, monkeypatch):
    overrides = {
        key: value for key, value in support.tiny("ssl", data, budget=0).items() if not key.startswith("data.")
    }
    preset = cdfsl_jax.train("ssl:domainnet,small", overrides | {"data.target": "clipart"}, tmp_path / "preset")
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "domainnet/tfds"))
    names = {"source": "real", "unlabelled": "clipart@unlabelled", "test": "clipart@test"}
    overrides |= {f"data.{split}": f"tfds:cdfsl_domainnet/{name}" for split, name in names.items()}
    assert (
        cdfsl_jax.train("ssl:folders,small", overrides, tmp_path / "named").results["results"]
        == preset.results["results"]
    )
    with pytest.raises(UserError, match="No prepared TFDS data set 'nothing'"):
        sources.at("tfds:nothing")
