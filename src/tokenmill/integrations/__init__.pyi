from . import jax as jax
from . import torch as torch
from . import transformers as transformers
