import re

from lightning_merge.errors import require
from lightning_merge.reporting import note


def upload(
    model: str,
    repo: str,
    *,
    scores: str | None = None,
    public: bool = False,
    overwrite: bool = False,
    trust_remote_code: bool = False,
) -> str:
    """Put a merged model on the Hugging Face Hub, from where every command takes it by its id.

    Args:
        model: The merged model's folder.
        repo: The repository, as OWNER/NAME. It is made if it does not exist.
        scores: A file from 'evaluate --json', for the model card.
        public: Make a new repository public. By default it is private.
        overwrite: Replace the merged model that the repository holds. Its history keeps the old one.
        trust_remote_code: Run Python code that the model brings with it.
    """
    from lightning_merge.checkpoints.task_record import FINGERPRINT_FILE
    from lightning_merge.deployment.hub import push, read_scores, repository_files
    from lightning_merge.store.merged import MergedFolder

    require(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repo), f"--repo must be OWNER/NAME, not '{repo}'.")
    merged = MergedFolder(model, trust_remote_code)
    files = repository_files(merged, repo, None if scores is None else read_scores(scores, merged))
    if any(name.endswith(FINGERPRINT_FILE) for name in files):
        note("This model holds its training molecules' fingerprints, from which their structures can be guessed.")
    if scores is None:
        note("The card will hold no scores. To add them, give --scores a file from 'evaluate --json'.")
    pinned = f"{repo}@{push(files, repo, public, overwrite)}"
    note(f"Uploaded {pinned}.")
    return pinned
