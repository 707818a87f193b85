"""Each file here runs in an environment of its own, which `make trainers` makes."""

import os

import pytest
from support.training import build_prose

# No trainer may report usage, log to a cloud or ask which cloud it is on.
os.environ.update(
    DECOUPLE_GCLOUD="TRUE",
    GCE_METADATA_HOST="127.0.0.1:9",
    GCE_METADATA_IP="127.0.0.1:9",
    GCE_METADATA_ROOT="127.0.0.1:9",
    TPU_SKIP_MDS_QUERY="1",
    HF_HUB_OFFLINE="1",
    MOSAICML_PLATFORM="false",
    OTEL_SDK_DISABLED="true",
    WANDB_MODE="disabled",
    GLOO_SOCKET_IFNAME="lo",
    TORCHDYNAMO_DISABLE="1",  # compiling a tiny model takes longer than training it
)


@pytest.fixture(scope="session")
def prose(tmp_path_factory):
    return build_prose(tmp_path_factory.mktemp("prose"), validation_fraction=0.02)
