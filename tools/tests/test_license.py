"""Each package has a copy of the repository's licence, since a build sees only the package's folder."""

import tarfile
import zipfile

import pytest

from workspace import EXAMPLES, MEMBERS, ROOT, UV, output

TEXT = (ROOT / "LICENSE").read_bytes()


def test_the_licence_is_mit():
    assert TEXT.startswith(b"MIT License\n\nCopyright (c) 2026 the tileops contributors\n")


@pytest.mark.parametrize("member", [*MEMBERS.values(), *EXAMPLES], ids=lambda member: member.name)
def test_the_sdist_and_the_wheel_built_from_it_have_the_licence(member, tmp_path):
    output(UV, "build", ROOT / member.folder, "--no-sources", "-o", tmp_path)
    (sdist,), (wheel,) = tmp_path.glob("*.tar.gz"), tmp_path.glob("*.whl")
    name = sdist.name.removesuffix(".tar.gz")
    with tarfile.open(sdist) as tar, zipfile.ZipFile(wheel) as archive:
        assert tar.extractfile(f"{name}/LICENSE").read() == TEXT
        assert archive.read(f"{name}.dist-info/licenses/LICENSE") == TEXT
        assert b"\nLicense-Expression: MIT\n" in archive.read(f"{name}.dist-info/METADATA")
