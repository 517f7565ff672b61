"""Where a store is: a local folder, or a prefix in an S3 bucket."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

S3_SCHEME = "s3://"

# What Delta, DuckDB and S3 all leave as it is.
_BUCKET = re.compile(r"[A-Za-z0-9][\w.-]{1,254}", re.ASCII)
_PART = re.compile(r"(?!\.\.?$)[\w.=-]+", re.ASCII)


@dataclass(frozen=True)
class S3Path:
    bucket: str
    key: str = ""

    def __truediv__(self, relative: str) -> "S3Path":
        return S3Path(self.bucket, f"{self.key}/{relative}".lstrip("/"))

    def __str__(self) -> str:
        return f"{S3_SCHEME}{self.bucket}/{self.key}".removesuffix("/")

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    def resolve(self) -> "S3Path":
        """As a Path's: the one spelling by which two are compared."""
        return self


Location = Path | S3Path


def local_folder(path: object) -> Path:
    if "://" in str(path):
        raise ValueError("it must be a local folder, not a URL")
    return Path(os.path.abspath(os.path.expanduser(str(path).strip())))


def parse_location(given: object) -> Location:
    """No error repeats what was given, which may hold a password."""
    text = str(given).strip()
    if text.lower().startswith("s3:/") and "://" not in text:
        raise ValueError("write it like s3://bucket/prefix, and in Python as a str, not a Path")
    if "://" not in text:
        return local_folder(text)
    if not text.lower().startswith(S3_SCHEME):
        raise ValueError("it must be a local folder or s3://bucket/prefix")
    bucket, *parts = text[len(S3_SCHEME) :].rstrip("/").split("/")
    if not _BUCKET.fullmatch(bucket):
        raise ValueError(
            "it names no bucket; write it like s3://bucket/prefix. A server's address goes in "
            "AWS_ENDPOINT_URL, and keys in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        )
    if not all(map(_PART.fullmatch, parts)):
        raise ValueError("between its slashes, a prefix can have only letters, digits and . _ = -")
    return S3Path(bucket, "/".join(parts))


def location_of(text: str) -> Location:
    """The inverse of str()."""
    bucket, _, key = text.removeprefix(S3_SCHEME).partition("/")
    return S3Path(bucket, key) if text.startswith(S3_SCHEME) else Path(text)
