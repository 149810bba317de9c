"""What each ended trial reported, kept so that an interrupted search needn't train it again.

Ray's own snapshot of a search is rewritten in place, and a kill can leave it empty.
"""

import contextlib
import json
from typing import Any

from pyarrow.fs import FileSelector, FileSystem
from ray import tune

from koss_plugins.tuning.fingerprint import fingerprint

_REPORTED = ("loss", "percent", "final_loss", "losses", "failure")


def key_of(config: dict[str, Any], searched: list[str]) -> str:
    """The name under which a trial is kept.

    Args:
        config: Its configuration.
        searched: The names in it that differ between trials.
    """
    return fingerprint({name: config[name] for name in searched})


class Journal(tune.Callback):
    """A callback of Ray's that writes one small file for each trial, in the search's own folder.

    Args:
        run_config: Ray's, with the name and the storage of the search.
        searched: The names of the values that differ between trials.
    """

    def __init__(self, run_config: Any, searched: list[str]) -> None:
        self.files, self.folder = run_config.storage_filesystem, str(run_config.storage_path)
        if self.files is None:
            self.files, self.folder = FileSystem.from_uri(self.folder)
        self.folder += f"/{run_config.name}/journal"
        self.files.create_dir(self.folder)
        self.searched = searched
        self.running: dict[str, list[dict[str, Any]]] = {}

    def read(self) -> dict[str, list[dict[str, Any]]]:
        """On an object store a folder exists only once it holds a file."""
        ended = {}
        for entry in self.files.get_file_info(FileSelector(self.folder, allow_not_found=True)):
            # A file that the kill cut short is a trial to run again.
            with self.files.open_input_stream(entry.path) as file, contextlib.suppress(ValueError):
                ended[entry.base_name] = json.loads(file.read())
        return ended

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: Any, **_: Any
    ) -> None:
        report = {name: result[name] for name in _REPORTED if name in result}
        self.running.setdefault(trial.trial_id, []).append(report)

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        path = f"{self.folder}/{key_of(trial.config, self.searched)}"
        with self.files.open_output_stream(path) as file:
            file.write(json.dumps(self.running.pop(trial.trial_id, [])).encode())
