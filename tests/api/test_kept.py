import os

import pytest

from rmgr.client import Client
from rmgr.model.errors import Refusal
from rmgr.model.snapshots import CHUNK_BYTES


def test_each_kept_file_is_sent_whole_and_only_as_data(lab):
    lab.start()
    files = {
        'a b\n"é.html': b"<script>",
        "deep/empty": b"",
        "deep/large": os.urandom(CHUNK_BYTES + 9),
        "z": b"z",
    }
    (lab.work / "deep").mkdir()
    for name, content in files.items():
        (lab.work / name).write_bytes(content)
    job = lab.rmgr(
        "submit", "--send", ".", "--keep", "*", "--", "ln", "-s", "/etc/passwd", "link"
    ).stdout.strip()
    lab.wait(job)
    with Client(directory=str(lab.master.directory)) as client:
        listed = [file for file in client.kept_files(job) if not file.path.startswith("rmgr-")]
        assert {file.path: client.read_kept(job, file.id) for file in listed} == files
        assert [file.size for file in listed] == [*map(len, files.values())]
        route = f"/v1/jobs/{job}/kept/{listed[0].id}"
        headers = lab.request("GET", route)[1]
        assert headers["Content-Disposition"] == "attachment; filename*=UTF-8''a%20b%0A%22%C3%A9.html"
        assert (headers["Content-Type"], headers["X-Content-Type-Options"]) == (
            "application/octet-stream",
            "nosniff",
        )
        assert "sandbox" in headers["Content-Security-Policy"]
        assert lab.request("GET", route, token=lab.token("ada"))[0] == 403
        client.remove_files(job)
        with pytest.raises(Refusal):
            client.read_kept(job, listed[0].id)
