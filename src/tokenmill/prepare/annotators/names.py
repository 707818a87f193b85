"""The built-in annotators, by their names in a command. A recipe may write _ for -."""

from typing import Any

from tokenmill.prepare.annotators.blocked_domains import BlockedDomains
from tokenmill.prepare.annotators.classifier.classifier import Classifier
from tokenmill.prepare.annotators.contamination.contamination import Contamination
from tokenmill.prepare.annotators.duplicates.near_duplicates import NearDuplicates
from tokenmill.prepare.annotators.lines.repeated_lines import RepeatedLines
from tokenmill.prepare.annotators.percentile import Percentile
from tokenmill.prepare.annotators.quality.quality import Quality

ANNOTATORS: dict[str, Any] = {
    "near-duplicates": NearDuplicates,
    "contamination": Contamination,
    "quality": Quality,
    "repeated-lines": RepeatedLines,
    "blocked-domains": BlockedDomains,
    "classifier": Classifier,
    "percentile": Percentile,
}
