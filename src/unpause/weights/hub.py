"""Files on the Hugging Face Hub, named hf://OWNER/MODEL[@REVISION][/FILE]."""

import re
from pathlib import Path, PurePosixPath

from unpause.errors import Refused
from unpause.weights.shards import INDEX_SUFFIX, USUAL_FILES, shard_names


def download(address: str) -> Path | None:
    """The file in the Hub's local cache, with its shards beside it. None if the Hub has no such file."""
    parts = re.fullmatch(r"hf://([^/@]+/[^/@]+)(?:@([^/]+))?(?:/(.*))?", address)
    if parts is None:
        raise Refused(f"{address} is not a Hugging Face address. Write hf://OWNER/MODEL or hf://OWNER/MODEL/FILE.")
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub import utils as errors
    except ImportError:
        raise Refused(f"{address} needs the Hugging Face client: pip install huggingface-hub") from None

    repository, revision, wanted = parts[1], parts[2], PurePosixPath(parts[3] or "")
    unreachable = False
    for name in [wanted] if wanted.suffix else [wanted / usual for usual in USUAL_FILES]:
        try:
            path = Path(hf_hub_download(repository, str(name), revision=revision))
            for shard in shard_names(path) if path.name.endswith(INDEX_SUFFIX) else ():
                hf_hub_download(repository, str(name.with_name(shard)), revision=revision)
            return path
        except errors.LocalEntryNotFoundError:
            unreachable = True
        except errors.EntryNotFoundError:
            continue
        except errors.GatedRepoError:
            raise Refused(f"{address} is gated. Accept its terms on the Hub, then log in or set HF_TOKEN.") from None
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
            return None
        except (errors.HfHubHTTPError, OSError, ValueError) as error:
            raise Refused(f"{address} cannot be downloaded: {error}") from None
    if unreachable:
        raise Refused(
            f"{address} is not in the local cache, and the Hub is out of reach or does not serve it. "
            "Check the name. For a machine with no network, `unpause inspect` fills the cache from one that has."
        )
    return None
