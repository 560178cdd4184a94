"""Unpack conda-forge packages, without their dependencies, into a folder.

Usage: fetch.py PLATFORM FOLDER SPEC...
"""

import asyncio
import shutil
import sys
import tempfile
from pathlib import Path

try:
    from rattler import Client, Gateway, Subdir
    from rattler.package_streaming import download_and_extract
except ModuleNotFoundError:
    sys.exit(f"To fetch {' '.join(sys.argv[3:])}, run: {sys.executable} -m pip install py-rattler")


async def fetch(platform: str, folder: Path, specs: list[str]) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    # The folder appears whole or not at all, so an interrupted fetch is simply repeated.
    with tempfile.TemporaryDirectory(dir=folder.parent) as work:
        client = Client.default_client()
        gateway = Gateway(cache_dir=Path(work, "index"), client=client)
        for index, spec in enumerate(specs):
            found = await gateway.query(
                ["conda-forge"], [Subdir(platform)], [spec], recursive=False
            )
            records = [record for source in found for record in source]
            if not records:
                sys.exit(f"conda-forge has no {spec} for {platform}")
            newest = max(records, key=lambda record: (record.version, record.build_number))
            unpacked = Path(work, str(index))
            await download_and_extract(client, newest.url, unpacked, newest.sha256)
            shutil.copytree(unpacked, Path(work, "all"), symlinks=True, dirs_exist_ok=True)
        shutil.rmtree(folder, ignore_errors=True)
        Path(work, "all").rename(folder)


if __name__ == "__main__":
    asyncio.run(fetch(sys.argv[1], Path(sys.argv[2]), sys.argv[3:]))
