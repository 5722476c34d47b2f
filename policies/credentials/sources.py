"""Where on the host a secret is kept. A policy never holds one itself."""

from typing import Self

from pydantic import Field, model_validator

from policies.network.tables import AbsolutePath, Table, mistake


class SecretSource(Table):
    from_file: AbsolutePath | None = None
    # The daemon's own environment.
    from_env: str | None = Field(None, min_length=1)
    # A program and its arguments. No shell is involved.
    from_command: tuple[str, ...] | None = Field(None, min_length=1)

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if [self.from_file, self.from_env, self.from_command].count(None) != 2:
            raise mistake(
                "must say where its secret is", "Give one of from_file, from_env and from_command"
            )
        return self
