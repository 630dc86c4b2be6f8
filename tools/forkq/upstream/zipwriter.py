"""Writing zip members reproducibly, and copying them without unpacking."""

import struct
import zipfile
from typing import BinaryIO

from forkq.base.errors import ForkqError
from forkq.base.limits import MIB
from forkq.base.tree import File

_LOCAL_HEADER = struct.Struct("<4s22xHH")


def _entry(name: str, attributes: int) -> zipfile.ZipInfo:
    entry = zipfile.ZipInfo(name, (1980, 1, 1, 0, 0, 0))
    entry.create_system = 3
    entry.external_attr = attributes
    return entry


def add_file(archive: zipfile.ZipFile, name: str, file: File) -> None:
    """Add *file* uncompressed: zlib and zlib-ng would give different bytes for the same input."""
    archive.writestr(_entry(name, file.mode << 16), file.data)


def copy_member(archive: zipfile.ZipFile, name: str, source: BinaryIO, member: zipfile.ZipInfo) -> None:
    """Add *member* of the zip file *source* as *name*, still compressed. ``zipfile`` has no call for this."""
    source.seek(member.header_offset)
    magic, name_size, extra_size = _LOCAL_HEADER.unpack(source.read(_LOCAL_HEADER.size).ljust(_LOCAL_HEADER.size))
    source.seek(name_size + extra_size, 1)
    entry = _entry(name, member.external_attr)
    entry.date_time, entry.compress_type, entry.CRC = member.date_time, member.compress_type, member.CRC
    entry.compress_size, entry.file_size = member.compress_size, member.file_size
    target = archive.fp
    assert target is not None
    entry.header_offset = archive.start_dir
    header = entry.FileHeader()
    target.write(header)
    left = member.compress_size
    while left and (chunk := source.read(min(left, MIB))):
        target.write(chunk)
        left -= len(chunk)
    if left or magic != b"PK\x03\x04":
        raise ForkqError(f"the member {member.filename} of upstream's wheel is damaged", "Get the wheel again.")
    archive.filelist.append(entry)
    archive.NameToInfo[name] = entry
    archive.start_dir += len(header) + member.compress_size
