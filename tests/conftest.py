import inspect
import os
import sys
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["WANDB_MODE"] = "offline" if os.environ.get("WANDB_MODE") == "offline" else "disabled"
os.environ.pop("UNPAUSE_ROOT", None)
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # an S3 client without keys would ask a cloud's metadata address
os.environ.update(AWS_ACCESS_KEY_ID="dummy-key", AWS_SECRET_ACCESS_KEY="dummy-secret")
os.environ["AWS_ENDPOINT_URL"] = "http://127.0.0.1:9"  # nothing listens; a test that needs S3 starts its own
os.environ["FSSPEC_CONFIG_DIR"] = os.devnull

import pytest

# torchmetrics imports transformers if it finds a recent one, which takes over a quarter of a launch. So the processes
# that tests start find a record of an old one. They can still import it, and this process sees its true version.
_QUICK_LAUNCH = str(Path(__file__).parent / "support/quick_launch")
sys.path[:] = [path for path in sys.path if path != _QUICK_LAUNCH]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_QUICK_LAUNCH, os.environ.get("PYTHONPATH")]))

pytest.register_assert_rewrite("support")


def pytest_collection_finish():
    """Any imported file counts as the user's code, which each run hashes and searches. So a test sees only its own."""
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if name.rpartition(".")[2].startswith("test_") else None
        if file and Path(file).is_relative_to(Path(__file__).parent):
            del sys.modules[name]


@pytest.fixture(autouse=True, scope="module")
def _own_module_imported(request):
    sys.modules[request.module.__name__] = request.module
    yield
    sys.modules.pop(request.module.__name__, None)


@pytest.fixture(autouse=True)
def _loaders_unwrapped():
    """Lightning wraps these constructors around a `*_dataloader` hook, and leaves them so if the hook raises."""
    yield
    data = sys.modules.get("torch.utils.data")
    for kind in (data.DataLoader, data.BatchSampler) if data else ():
        kind.__init__ = inspect.unwrap(kind.__init__)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture
def lab(tmp_path):
    from support.lab import Lab

    lab = Lab(tmp_path)
    yield lab
    lab.close()
