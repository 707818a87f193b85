import functools
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("quick")

# No test may find a real account, a metadata service or a usage report's collector.
os.environ.update(
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    NO_GCE_CHECK="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    RAY_USAGE_STATS_ENABLED="0",
    JAX_PLATFORMS="cpu",
)
for name in ("RANK", "WORLD_SIZE", "AWS_PROFILE", "AWS_SESSION_TOKEN", "RAY_ADDRESS"):
    os.environ.pop(name, None)


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    os.environ["TOKENMILL_HOME"] = str(tmp_path_factory.mktemp("tokenmill-home"))


@functools.cache
def _hub_problem(name):
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(name, "config.json", etag_timeout=30)
    except Exception as error:
        return f"{name} cannot be fetched from the Hugging Face Hub: {type(error).__name__}"
    return None


@pytest.fixture(scope="session")
def hub():
    def require(name):
        if problem := _hub_problem(name):
            (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(problem)
        return name

    return require


@pytest.fixture(scope="session")
def sample():
    """Other projects' files, which are not kept here. TOKENMILL_SAMPLES names their folder."""

    def find(name):
        folder = os.environ.get("TOKENMILL_SAMPLES")
        if not folder or not Path(folder, name).exists():
            pytest.skip(f"{name} is another project's file, and is not in TOKENMILL_SAMPLES")
        return Path(folder, name)

    return find
