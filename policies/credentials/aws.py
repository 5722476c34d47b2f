"""The keys of `provider = "aws_sts"`."""

from typing import Literal

from policies.credentials.tables import Credential


class AwsSts(Credential):
    provider: Literal["aws_sts"]
