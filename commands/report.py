"""`report`: the curves, data and samples of one run, or of several side by side."""

from pathlib import Path

from config.arguments import RunArguments
from config.errors import UserError
from config.logs import log
from config.verbs import ReportArguments
from runs.report.page import REPORT_FILE, write_report
from runs.report.ranking import ranking


def run(args: RunArguments, own: ReportArguments) -> None:
    if not own.runs:
        raise UserError("name one or more run folders: report RUN...")
    folders = [Path(name).expanduser() for name in own.runs]
    target = Path(own.to or (folders[0] if len(folders) == 1 else "")).expanduser()
    if target.is_dir():
        target /= REPORT_FILE
    elif own.to and target.suffix.lower() != ".html":
        raise UserError(f"--to {own.to} must be a folder, or a file that ends in .html")
    try:
        runs = write_report(folders, target)
    except OSError as error:
        raise UserError(f"{target} cannot be written ({error.strerror}); give --to") from error
    if len(runs) > 1:
        log.info("%s", ranking(runs))
    print(target.absolute())
