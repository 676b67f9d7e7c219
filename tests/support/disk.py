"""What an output holds on disk."""

from pathlib import Path

from featpack.storage import Output

RECORDS = {"plan.json", "state.json", "fitted.json", "result.json"}
LOCKS = {f".{name}.lock" for name in RECORDS}


def folder_bytes(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def scratch_files(output, job):
    """What is in a job's folder, other than its records and the files that the manifest lists. Empty folders count."""
    listed, found = Output(output).manifest.listed_paths(), (output / "jobs" / job).rglob("*")
    found = (path for path in found if path.name not in RECORDS | LOCKS and (path.is_file() or not any(path.iterdir())))
    return {str(path.relative_to(output)) for path in found} - listed
