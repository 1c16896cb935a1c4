"""The Porto taxi trips: data set 339 of the UCI Machine Learning Repository.

It is a zip that holds train.csv.zip, which holds train.csv. UCI states neither a length nor a
checksum, so it is the archives' own CRC-32 that shows a download to be whole.
"""

import zipfile
import zlib
from pathlib import Path, PurePosixPath

from waylore._core.display import log, progress
from waylore._io.files import PathLike
from waylore.datasets.download import OutputFile, as_size, connect, failure, save, stated_bytes

HOME = "https://archive.ics.uci.edu"
ARCHIVE = "static/public/339/taxi+service+trajectory+prediction+challenge+ecml+pkdd+2015.zip"
_CREDIT = (
    "Moreira-Matias, Ferreira, Mendes-Moreira and others (2015): Taxi Service Trajectory - "
    "Prediction Challenge, ECML PKDD 2015. UCI Machine Learning Repository, "
    "https://doi.org/10.24432/C55W25. Licence: CC BY 4.0."
)
ARCHIVE_BYTES = 534_065_916
MOST_ARCHIVE_BYTES = 1_000_000_000
MOST_TABLE_BYTES = 4_000_000_000
_ROOM_PER_BYTE = 4.7
"""Disk space per byte downloaded: the inner archive and its CSV file exist together."""


def download_porto(output: PathLike | None = None, *, mirror: str | None = None) -> Path:
    """Fetch a year of Porto's taxi trips as one CSV file, and return its path.

    Args:
        output: A .csv file, or a folder for porto.csv; by default the current one.
        mirror: The address of a server that has the same paths as UCI's.
    """
    target = OutputFile.of(output, "porto.csv")
    with connect(HOME, mirror) as site, site.opened(url := f"{site.home}/{ARCHIVE}") as reply:
        size = stated_bytes(reply) or ARCHIVE_BYTES
        log.warning("Fetching the Porto taxi trips: %s.\n%s", as_size(size), _CREDIT)
        with target.staged(int(_ROOM_PER_BYTE * size)) as staged:
            outer, inner = staged.with_name("outer.zip"), staged.with_name("inner.zip")
            save(reply, outer, b"PK\x03\x04", MOST_ARCHIVE_BYTES, size)
            _unpack(outer, "train.csv.zip", inner, MOST_ARCHIVE_BYTES, url)
            _unpack(inner, "train.csv", staged, MOST_TABLE_BYTES, url)
    return target.path


def _unpack(archive: Path, name: str, path: Path, most_bytes: int, url: str) -> None:
    """Extract one member and delete the archive. zipfile reads no more than the stated size."""
    try:
        with zipfile.ZipFile(archive) as opened:
            members = (one for one in opened.infolist() if PurePosixPath(one.filename).name == name)
            if (member := next(members, None)) is None:
                raise failure(url, f"the archive holds no {name}")
            if member.file_size > most_bytes:
                raise failure(url, f"{name} would unpack to more than {as_size(most_bytes)}")
            # zipfile expands a block of any other method whole, whatever size was stated.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise failure(url, f"{name} is packed in an unusual way")
            with (
                opened.open(member) as source,
                path.open("wb") as file,
                progress(f"Unpacking {name}", member.file_size) as advance,
            ):
                while block := source.read(1 << 20):
                    advance(file.write(block))
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise failure(url, "the archive is damaged or incomplete") from error
    archive.unlink()
