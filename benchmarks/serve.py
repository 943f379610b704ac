"""Benchmark `emtn serve`, on loopback. Run it on an idle machine.

    python benchmarks/serve.py [--source SCAN] [--only latency load memory] [--quick]

It needs the dev extra and DCMTK's storescu. It exits with 1 if a target is missed.
"""

import argparse
import gc
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from speed_inputs import resample_scan

from emtn.io.reader import read_scan
from emtn.phantom import generate_chest_phantom

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import builders
from server.harness import (
    Pacs,
    Server,
    build_study,
    build_zip,
    encode_image,
    require_dcmtk,
    wait_until,
)

SENDER_COUNT = 4


def print_result(title, value, is_met):
    print(f"| {title} | {value} | {'met' if is_met else 'MISSED'} |", flush=True)
    return is_met


def measure_upload_latency(server, name, content):
    end_times = []

    def generate_body():
        yield b'--b\r\nContent-Disposition: form-data; name="file"; '
        yield f'filename="{name}"\r\n\r\n'.encode()
        for start in range(0, len(content), 2**20):
            yield content[start : start + 2**20]
        end_times.append(time.perf_counter())
        yield b"\r\n--b--\r\n"

    headers = {"Content-Type": "multipart/form-data; boundary=b"}
    response = server.http.post("/api/scans", content=generate_body(), headers=headers)
    scan = server.wait_for_scan(response.raise_for_status().json()["id"])
    seconds = time.perf_counter() - end_times[0]
    assert scan["status"] == "ok", scan["error"]
    return seconds


def build_uploads(scan, directory):
    files = {f"{n}.dcm": encode_image(image) for n, image in enumerate(build_study(scan))}
    return {
        "DICOM, stored.zip": build_zip(files),
        "DICOM, deflated.zip": build_zip(files, zipfile.ZIP_DEFLATED),
        "NIfTI.nii.gz": builders.write_volume(scan, directory / "scan.nii.gz").read_bytes(),
    }


def measure_latency(scan, directory, quick):
    targets_met, uploads = [], build_uploads(scan, directory)
    with Server(directory, "--keep-days", 0) as server:
        for name, content in uploads.items():
            os.sync()
            runs = [measure_upload_latency(server, name, content) for _ in range(2 if quick else 5)]
            median = statistics.median(runs)
            value = f"{median:.2f} s (the first {runs[0]:.2f}, the slowest {max(runs):.2f})"
            targets_met.append(print_result(f"Last byte to result, {name}", value, median <= 1.5))
    return all(targets_met)


def run_storescu(server, directory):
    command = [
        require_dcmtk("storescu"),
        "-aec",
        "EMTN",
        "+sd",
        "127.0.0.1",
        str(server.dicom_port),
        directory,
    ]
    subprocess.run(command, check=True, env=os.environ | {"TCP_NODELAY": "1"}, timeout=900)


def measure_load(scan, directory, quick):
    count, identities = SENDER_COUNT if quick else 20, []
    for n in range(count):
        builders.save_datasets(images := build_study(scan), directory / f"study-{n}")
        identities.append(images[:1])
    os.sync()
    with Pacs() as pacs, Server(directory, "--dicom-port", 0, "--send-to", pacs.address) as server:

        def send_studies(first):
            for n in range(first, count, SENDER_COUNT):
                run_storescu(server, directory / f"study-{n}")

        gc.freeze()  # Otherwise this process's garbage collection would be timed.
        latencies_ms, start = [], time.perf_counter()
        with ThreadPoolExecutor(SENDER_COUNT) as pool:
            senders = pool.map(send_studies, range(SENDER_COUNT))
            while len(pacs.stored) < 3 * count and time.perf_counter() < start + 45 * count:
                for address in ("/", "/rows", "/api/scans"):
                    request_time = time.perf_counter()
                    server.http.get(address).raise_for_status()
                    latencies_ms.append(1000 * (time.perf_counter() - request_time))
                time.sleep(0.1)
            list(senders)
        seconds, listed = time.perf_counter() - start, server.list_scans()
    complete_count = sum(
        s["status"] == "ok" and s["images_received"] == len(scan.voxels) for s in listed
    )
    delivered_count = sum(len(pacs.find_objects(images)) == 3 for images in identities)
    value = f"{complete_count} complete, {delivered_count} delivered of {count}, {seconds:.0f} s"
    none_lost = print_result(
        f"Studies from {SENDER_COUNT} senders", value, complete_count == delivered_count == count
    )
    median, slowest = statistics.median(latencies_ms), max(latencies_ms)
    value = f"median {median:.0f} ms, the slowest of {len(latencies_ms)} {slowest:.0f} ms"
    return print_result("HTTP latency under that load", value, slowest <= 200) and none_lost


def measure_memory(scan, directory, quick):
    """Alternate uploads and DICOM studies. The last tenth must be within 5% of the second."""
    count, sizes, images = 20 if quick else 200, [], build_study(scan)
    upload = build_uploads(scan, directory)["DICOM, stored.zip"]
    with Pacs() as pacs:
        options = ("--dicom-port", 0, "--quiet-time", 0, "--send-to", pacs.address)
        with Server(directory, "--keep-days", 0, *options) as server:
            (worker,) = server.list_workers()
            for n in range(count):
                if n % 2:
                    for image in images:
                        image.StudyInstanceUID, image.AccessionNumber = f"2.25.{n}", str(n)
                    run_storescu(server, builders.save_datasets(images, directory / "study"))
                    server.wait_for_delivery(server.find_scan_id(images))
                    wait_until(lambda: not server.list_scans()[0]["images_kept"])
                else:
                    measure_upload_latency(server, "scan.zip", upload)
                # A replaced worker would hide a leak, so it raises NoSuchProcess here.
                processes = (psutil.Process(server.process.pid), worker)
                sizes.append([process.memory_info().rss / 2**20 for process in processes])
    targets_met, tenth = [], count // 10
    for title, column in zip(("server", "worker"), zip(*sizes, strict=True), strict=True):
        early, late = statistics.mean(column[tenth : 2 * tenth]), statistics.mean(column[-tenth:])
        value = f"{early:.0f} MB early, {late:.0f} MB late"
        targets_met.append(
            print_result(f"Memory of the {title} over {count} scans", value, late <= 1.05 * early)
        )
    return all(targets_met)


def main():
    benchmarks = {"latency": measure_latency, "load": measure_load, "memory": measure_memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, help="a whole chest CT; by default a synthetic one")
    parser.add_argument("--only", nargs="+", choices=benchmarks, default=list(benchmarks))
    parser.add_argument("--quick", action="store_true", help="a smoke test with a few small scans")
    options = parser.parse_args()
    source = read_scan(options.source) if options.source else generate_chest_phantom()[0]
    scan = resample_scan(source, *((40, 256) if options.quick else (300, 512)))
    print(f"| Scans of {' x '.join(map(str, scan.voxels.shape))} | Value | Target |\n|---|---|---|")
    targets_met = []
    for name in options.only:
        directory = Path(tempfile.mkdtemp(prefix="emtn-serve-"))
        try:
            targets_met.append(benchmarks[name](scan, directory, options.quick))
        finally:
            shutil.rmtree(directory)
    sys.exit(not all(targets_met))


if __name__ == "__main__":
    main()
