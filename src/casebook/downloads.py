"""Files that a chapter or the emulator needs from the internet: cached, checked and announced."""

import shutil
import sys
import warnings
import zipfile
import zlib
from dataclasses import dataclass
from functools import reduce
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urlsplit

import remotezip
import requests
from filelock import FileLock
from tqdm import tqdm

from casebook.cache import cache_folder

with warnings.catch_warnings(action="ignore"):  # in a notebook, its progress bar asks for widgets that we do not use
    import pooch

LARGE = 100_000_000
_SMALL = 100_000  # a file under this arrives too soon to be worth announcing
_TIMEOUT = (4, 60)  # seconds to connect, and between bytes

# One failure to connect answers for every later file from that host.
_unreachable: set[str] = set()


class Unavailable(Exception):
    """The file cannot be had. The message is the reason to give for skipping the check."""


@dataclass(frozen=True)
class Download:
    """A file at `url`. With `member`, one file of the zip there, read by range requests without the rest."""

    url: str
    sha256: str  # of the member, if there is one
    size: int  # bytes that cross the network
    member: str = ""

    @property
    def name(self) -> str:
        return PurePosixPath(self.member or unquote(urlsplit(self.url).path)).name

    def __str__(self) -> str:
        within = f" of {PurePosixPath(urlsplit(self.url).path).name}" if self.member else ""
        size = f"{self.size / 1e6:,.1f} MB" if self.size >= _SMALL else f"{self.size / 1e3:,.1f} kB"
        return f"{self.name}{within} ({size})"


def fetch(download: Download, large_downloads: bool = False) -> Path:
    """The path of the file, downloaded if the cache lacks it. Raises Unavailable."""
    if download.size > LARGE and not large_downloads:
        raise Unavailable(f"{download} is a large download. Allow it with -p large_downloads=true.")
    host = urlsplit(download.url).netloc
    offline = Unavailable(f"{download} is not cached, and {host} cannot be reached.")

    def transfer(url: str, output: str, _: object) -> None:
        if host in _unreachable:
            raise offline
        if download.size >= _SMALL:
            print(f"Downloading {download} from {host}", file=sys.stderr, flush=True)
        if download.member:
            with remotezip.RemoteZip(url, timeout=_TIMEOUT) as archive, open(output, "wb") as file:
                shutil.copyfileobj(archive.open(download.member), file, 1 << 20)
        else:
            # The bar shows only on a terminal.
            with tqdm(total=download.size or 1, unit="B", unit_scale=True, leave=False, disable=None) as bar:
                pooch.HTTPDownloader(progressbar=bar, timeout=_TIMEOUT, chunk_size=1 << 20)(url, output, None)

    folder = cache_folder() / download.sha256[:16]
    pooch.get_logger().setLevel("WARNING")  # its own announcement names the home folder
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):
            return Path(pooch.retrieve(download.url, download.sha256, download.name, folder, downloader=transfer))
    except Unavailable:
        raise
    except Exception as error:
        cause = error.__context__ if isinstance(error, remotezip.RemoteIOError) else error
        if isinstance(cause, requests.ConnectionError):
            _unreachable.add(host)
            raise offline from None
        raise Unavailable(f"{download} could not be fetched from {host}: {_explain(cause or error)}.") from None


def extract(download: Download, member: str, large_downloads: bool = False) -> Path:
    """The path of one file of a zip or wheel, unpacked once into the cache. Raises Unavailable."""
    archive_path = fetch(download, large_downloads)
    path = archive_path.with_name(PurePosixPath(member).name)
    try:
        with FileLock(path.with_name(".lock")), zipfile.ZipFile(archive_path) as archive:
            if not path.exists() or _crc(path) != archive.getinfo(member).CRC:
                with path.open("wb") as file:
                    shutil.copyfileobj(archive.open(member), file, 1 << 20)
    except OSError as error:
        raise Unavailable(f"{path.name} could not be unpacked: {_explain(error)}.") from None
    return path


def _crc(path: Path) -> int:
    with path.open("rb") as file:
        return reduce(lambda crc, block: zlib.crc32(block, crc), iter(lambda: file.read(1 << 20), b""), 0)


def _explain(error: BaseException) -> str:
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return f"the server answered {error.response.status_code}"
    if isinstance(error, remotezip.RangeNotSupported):
        return "the server does not serve parts of a file"
    if isinstance(error, ValueError | zipfile.BadZipFile | KeyError):
        return "what arrived does not match its checksum, and was discarded"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror} (CASEBOOK_CACHE chooses the cache folder)"
    return f"the transfer broke off ({type(error).__name__})"
